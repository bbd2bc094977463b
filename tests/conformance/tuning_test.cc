// The algorithms of cuBLASLt: its defects, and the others that a shape tries once it is used often.
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class TuningTest : public ServerTest {};
GEMMD_SERVER_SUITE(TuningTest);

TEST_P(TuningTest, LongSumsLoseNoTerms) {
  for (const int64_t k : {11'528, 11'529, 23'056, 61'448}) {
    v1::GemmRequest request;
    *request.mutable_a() = Put(server(), Filled(kF16, {64, k}, 1));
    *request.mutable_b() = Put(server(), Filled(kF16, {k, 64}, 1));
    request.mutable_output()->set_type(kF32);
    EXPECT_TRUE(Right(Mismatch(Read(server(), server().Call(request).d()),
                               Exact(kF32, {64, 64}, [k](At) { return static_cast<double>(k); }))));
  }
}

TEST_P(TuningTest, EveryAlgorithmThatIsTriedGivesTheRightAnswer) {
  if (server().process().backend() != "cuda") GTEST_SKIP() << "only cuBLASLt is tuned";
  constexpr int kQuietUses = 1020;
  constexpr int kCheckedUses = 60;
  for (GemmCase gemm : {Plain({88, 39, 347}, {kF32, kF32, kF32}, Values::kFull),
                        Plain({56, 40, 192}, {kF64, kF64, kF64}, Values::kFull),
                        Plain({97, 27, 386}, {kF16, kF16, kF16}, Values::kFull),
                        Plain({40, 64, 4096}, {kBf16, kBf16, kBf16}, Values::kFull),
                        Plain({1, 200, 4000}, {kBf16, kBf16, kBf16}, Values::kFull)}) {
    gemm.a.storage.place = gemm.b.storage.place = Place::kBuffer;
    const Product product(server(), gemm, rng_);
    for (int use = 0; use < kQuietUses; ++use) server().Call(product.request());
    for (int use = 0; use < kCheckedUses; ++use) ASSERT_TRUE(Right(product.Run())) << use;
  }
}

}  // namespace
}  // namespace gemmd::test
