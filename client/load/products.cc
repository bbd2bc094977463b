#include "client/load/products.h"

#include <array>
#include <atomic>
#include <utility>

#include "gemmd/client.h"

namespace gemmd::load {
namespace {

// Writes to one buffer are ordered, so resident results take turns over several.
constexpr int kResultBuffers = 4;

std::span<const std::byte> ElementsOf(const Matrix& matrix) {
  return matrix.bytes().As<std::byte>();
}

class ProductCaller final : public Caller {
 public:
  // `a` is absent unless everything is resident.
  ProductCaller(Client client, const Workload& workload, Matrix a, Matrix b, CallOptions options)
      : workload_(workload),
        a_(std::move(a)),
        b_(std::move(b)),
        options_(std::move(options)),
        client_(std::move(client)) {
    if (!a_) return;
    const Matrix shape = {DataType::kBF16, workload.shape().m, workload.shape().n};
    for (Matrix& d : results_) d = client_.CreateBuffer({.description = shape}).matrix;
  }

  Verdict Call(int64_t call) override {
    try {
      return Judge(call, client_.Run(Product(call), options_));
    } catch (const Error& error) {
      return {error};
    }
  }

  void Start(int64_t call, std::function<void(const Verdict&)> done) override {
    auto judge = [this, call, done = std::move(done)](Outcome<Reply<Gemm>> outcome) {
      done(outcome.ok() ? Judge(call, outcome.value()) : Verdict{outcome.error()});
    };
    client_.Submit(Product(call), std::move(judge), options_);
  }

  int64_t CountWrongResidentResults() {
    int64_t wrong = 0;
    for (int i = 0; i < kResultBuffers; ++i) {
      if (written_[i] && !workload_.IsProduct(0, ElementsOf(client_.Fetch(results_[i])))) ++wrong;
    }
    return wrong;
  }

 private:
  Gemm Product(int64_t call) const {
    if (!a_) return {.a = workload_.a(call), .b = b_};
    return {.a = a_, .b = b_, .output = Output::Over(results_[call % kResultBuffers])};
  }

  Verdict Judge(int64_t call, const Reply<Gemm>& reply) {
    if (a_) written_[call % kResultBuffers] = true;
    return {.wrong = !a_ && !workload_.IsProduct(call, ElementsOf(reply.d)), .stats = reply.stats};
  }

  const Workload& workload_;
  const Matrix a_;
  const Matrix b_;
  const CallOptions options_;
  std::array<Matrix, kResultBuffers> results_;
  std::array<std::atomic<bool>, kResultBuffers> written_ = {};
  Client client_;
};

}  // namespace

ProductLoad::ProductLoad(const Workload& workload, Residence residence, int clients,
                         const ClientOptions& client_options, const CallOptions& call_options) {
  Matrix a;
  Matrix b = workload.b();
  for (int i = 0; i < clients; ++i) {
    Client client(client_options);
    if (i == 0 && residence == Residence::kAll) a = client.Put(workload.a(0)).matrix;
    if (i == 0 && residence != Residence::kNone) b = client.Put(b).matrix;
    callers_.push_back(
        std::make_unique<ProductCaller>(std::move(client), workload, a, b, call_options));
  }
}

Measurement ProductLoad::Run(const Plan& plan) const { return Drive(callers_, plan); }

int64_t ProductLoad::CountWrongResidentResults() const {
  int64_t wrong = 0;
  for (const std::unique_ptr<Caller>& caller : callers_) {
    wrong += static_cast<ProductCaller&>(*caller).CountWrongResidentResults();
  }
  return wrong;
}

}  // namespace gemmd::load
