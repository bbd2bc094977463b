#include "client/blas/offload.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "client/blas/agent.h"

namespace gemmd::blas {
namespace {

using Clock = std::chrono::steady_clock;

// Without GEMMD_BLAS_MIN_FLOPS: a host computes some tens of operations in the time that it sends
// a byte, and a few billion in the time that a chunked call takes.
constexpr double kDefaultMinFlops = 4e9;
constexpr double kDefaultMinFlopsPerByte = 64;
// Finding out that the server is still gone takes over a second.
constexpr std::chrono::seconds kPauseAfterLoss(60);
// Beyond this, giving the memory back is worth starting an agent for each product.
constexpr int64_t kMostKeptBytes = int64_t{1} << 30;

void WarnOnce(const char* cause) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  std::fprintf(stderr, "libgemmd_blas: using the program's own BLAS: %s\n", cause);
}

std::optional<double> ReadMinFlops() {
  const char* text = std::getenv("GEMMD_BLAS_MIN_FLOPS");
  if (text == nullptr || *text == '\0') return std::nullopt;
  char* end = nullptr;
  const double flops = std::strtod(text, &end);
  if (*end == '\0' && flops >= 0) return flops;
  std::fputs("libgemmd_blas: ignoring GEMMD_BLAS_MIN_FLOPS; it must be a number such as 1e9\n",
             stderr);
  return std::nullopt;
}

// Whether the arguments are valid and there is something to multiply.
bool IsProduct(const Product& p) {
  constexpr std::string_view kTransposes = "NTC";
  return kTransposes.find(p.transa) != std::string_view::npos &&
         kTransposes.find(p.transb) != std::string_view::npos && std::min({p.m, p.n, p.k}) > 0 &&
         p.lda >= (p.transa == 'N' ? p.m : p.k) && p.ldb >= (p.transb == 'N' ? p.k : p.n) &&
         p.ldc >= p.m && ScalarAt(p.type, p.alpha) != 0.0;
}

bool IsWorthSending(const Product& p) {
  static const std::optional<double> kMinFlops = ReadMinFlops();
  const auto m = static_cast<double>(p.m);
  const auto n = static_cast<double>(p.n);
  const auto k = static_cast<double>(p.k);
  const double flops = (IsComplex(p.type) ? 8 : 2) * m * n * k;
  if (kMinFlops) return flops >= *kMinFlops;
  const double bytes = (m * k + k * n + m * n) * static_cast<double>(BytesOf(p.type, 1));
  return flops >= kDefaultMinFlops && flops >= kDefaultMinFlopsPerByte * bytes;
}

// One process's way to the server.
struct Route {
  const pid_t process = getpid();
  std::mutex mutex;
  std::optional<Agent> agent;
  Clock::time_point paused_until;
};

// Routes are never destroyed: the program may multiply while it exits, and one that a child
// inherits may have been in use at the fork.
Route& RouteOfThisProcess() {
  static std::atomic<Route*> current = nullptr;
  Route* route = current;
  if (route != nullptr && route->process == getpid()) return *route;
  auto fresh = std::make_unique<Route>();
  return current.compare_exchange_strong(route, fresh.get()) ? *fresh.release() : *route;
}

// Null if `library` has no such function but this library's own.
void* FindIn(void* library, const char* name) {
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  Dl_info found = {};
  Dl_info ours = {};
  dladdr(reinterpret_cast<void*>(&FindIn), &ours);
  const bool foreign = dladdr(function, &found) != 0 && found.dli_fbase != ours.dli_fbase;
  return foreign ? function : nullptr;
}

}  // namespace

bool TryOffload(const Product& product) {
  if (!IsProduct(product) || !IsWorthSending(product)) return false;
  Route& route = RouteOfThisProcess();
  const std::lock_guard lock(route.mutex);
  if (Clock::now() < route.paused_until) return false;
  if (!route.agent) route.agent.emplace();
  const Answer answer = route.agent->Run(product);
  const bool done = answer.fate == Fate::kDone;
  if (!done) WarnOnce(answer.message);
  if (!done || route.agent->kept_bytes() > kMostKeptBytes) route.agent.reset();
  if (answer.fate == Fate::kUnreachable) route.paused_until = Clock::now() + kPauseAfterLoss;
  return done;
}

void* FindOwnBlas(const char* name, const void* caller) {
  if (void* next = dlsym(RTLD_NEXT, name)) return next;
  // A plug-in, such as NumPy's, that was loaded privately has its BLAS among its own dependencies.
  if (Dl_info info = {}; dladdr(caller, &info) != 0) {
    if (void* own = FindIn(dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name)) return own;
  }
  for (const char* usual : {"libblas.so.3", "libcblas.so.3", "libopenblas.so.0"}) {
    if (void* function = FindIn(dlopen(usual, RTLD_LAZY | RTLD_LOCAL), name)) return function;
  }
  std::fprintf(stderr, "libgemmd_blas: %s must run locally, but the program has no BLAS\n", name);
  std::abort();
}

}  // namespace gemmd::blas
