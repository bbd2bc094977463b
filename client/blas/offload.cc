#include "client/blas/offload.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace gemmd::blas {
namespace {

using Clock = std::chrono::steady_clock;

// Without GEMMD_BLAS_MIN_FLOPS: a host computes some tens of operations in the time that it sends
// a byte, and a few billion in the time that a chunked call takes.
constexpr double kDefaultMinFlops = 4e9;
constexpr double kDefaultMinFlopsPerByte = 64;
// Finding out that the server is still gone takes over a second.
constexpr std::chrono::seconds kPauseAfterLoss(60);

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

template <typename Real>
bool IsZero(const void* number, bool complex) {
  const auto* parts = static_cast<const Real*>(number);
  return parts[0] == 0 && (!complex || parts[1] == 0);
}

// Whether the arguments are valid and there is something to multiply.
bool IsProduct(const Product& p) {
  constexpr std::string_view kTransposes = "NTC";
  if (kTransposes.find(p.transa) == std::string_view::npos ||
      kTransposes.find(p.transb) == std::string_view::npos || std::min({p.m, p.n, p.k}) <= 0 ||
      p.lda < (p.transa == 'N' ? p.m : p.k) || p.ldb < (p.transb == 'N' ? p.k : p.n) ||
      p.ldc < p.m) {
    return false;
  }
  const bool single = p.type == DataType::kF32 || p.type == DataType::kC64;
  return !(single ? IsZero<float> : IsZero<double>)(p.alpha, IsComplex(p.type));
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

// gRPC does not survive a fork, so the client belongs to the first process that asks for it.
bool MayUseClient() {
  static std::atomic<pid_t> owner = 0;
  pid_t current = 0;
  if (owner.compare_exchange_strong(current, getpid()) || current == getpid()) return true;
  WarnOnce("this process was forked from one that had already connected");
  return false;
}

decltype(&GemmdBlasRun) LoadClient() {
  void* library = dlopen("$ORIGIN/libgemmd_blas_remote.so", RTLD_NOW | RTLD_LOCAL);
  void* run = library != nullptr ? dlsym(library, "GemmdBlasRun") : nullptr;
  if (run == nullptr) WarnOnce(dlerror());
  return reinterpret_cast<decltype(&GemmdBlasRun)>(run);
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
  static std::atomic<Clock::rep> paused_until = 0;
  if (!IsProduct(product) || !IsWorthSending(product) || !MayUseClient() ||
      Clock::now().time_since_epoch().count() < paused_until) {
    return false;
  }
  static const auto kRun = LoadClient();
  if (kRun == nullptr) return false;
  Attempt attempt = {};
  kRun(product, attempt);
  if (attempt.fate == Fate::kDone) return true;
  WarnOnce(attempt.message);
  if (attempt.fate == Fate::kServerGone) {
    paused_until = (Clock::now() + kPauseAfterLoss).time_since_epoch().count();
  }
  return false;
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
