// GemmStridedBatched and GemmArray.
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class BatchedGemmTest : public ServerTest {};
GEMMD_SERVER_SUITE(BatchedGemmTest);

constexpr Types kTypes[] = {{kF64, kF64, kF64},   {kF32, kF32, kF32},    {kF16, kF16, kF16},
                            {kBf16, kBf16, kF32}, {kE4m3, kE4m3, kBf16}, {kI8, kI8, kI32},
                            {kI64, kI64, kI64},   {kC64, kC64, kC64},    {kF16, kBf16, kF32}};

// Past the GPU planner's threshold, and no larger.
constexpr Size kLarge = {112, 96, 208};

GemmCase Batch(int64_t count, Size size, Types types) {
  GemmCase gemm = Plain(size, types);
  gemm.batch = count;
  return gemm;
}

TEST_P(BatchedGemmTest, MultipliesPackedBatches) {
  for (const Types types : kTypes) {
    for (GemmCase gemm :
         {Batch(301, kTiny, types), Batch(70, {8, 8, 8}, types), Batch(3, kRagged, types),
          Batch(5, kSmallAligned, types), Batch(2, kLarge, types), Batch(2, kLargeOdd, types)}) {
      gemm.values = Values::kFull;
      gemm.b.transpose = v1::TRANSPOSE_CONJUGATE_TRANSPOSE;
      Check(gemm);
    }
  }
}

TEST_P(BatchedGemmTest, FollowsGappedAndInterleavedStrides) {
  for (const Types types : kTypes) {
    for (const Size size : {kTiny, kSmallAligned, kLarge}) {
      // With a gap of 1, only the first member is aligned.
      for (const Storage storage :
           {Storage{.place = Place::kBuffer, .gap = 1},
            Storage{.place = Place::kInline, .column_major = true, .pad = 16, .gap = 32},
            Storage{.place = Place::kBuffer, .interleaved = true}}) {
        GemmCase gemm = Batch(size.m == kLarge.m ? 2 : 4, size, types);
        gemm.a.storage = gemm.b.storage = gemm.d.storage = storage;
        Check(gemm);
      }
    }
  }
}

TEST_P(BatchedGemmTest, BroadcastsAnyOperand) {
  for (const Type type : {kF32, kBf16, kI32}) {
    for (const Size size : {kTiny, kSmallAligned, kLarge}) {
      for (int which = 0; which < 4; ++which) {
        GemmCase gemm = Batch(3, size, {type, type, type});
        gemm.a.broadcast = which == 0;
        gemm.b.broadcast = which == 1;
        gemm.c = {.type = type, .broadcast = which == 2};
        gemm.beta = 2;
        gemm.bias = which % 2 == 0 ? Bias::kPerRow : Bias::kPerColumn;
        gemm.bias_operand = {.type = type, .broadcast = which == 3};
        Check(gemm);
      }
    }
  }
}

TEST_P(BatchedGemmTest, TakesTheCountFromTheRequest) {
  GemmCase gemm = Batch(4, kRagged, {kF32, kF32, kF32});
  gemm.b.broadcast = true;
  const Product product(server(), gemm, rng_);
  v1::GemmStridedBatchedRequest request = product.StridedRequest();
  request.set_batch_count(4);
  request.mutable_a()->clear_batch_count();
  request.mutable_b()->set_batch_stride(0);
  EXPECT_TRUE(Right(product.Mismatch(server().Call(request))));
}

TEST_P(BatchedGemmTest, AppliesTheEpilogueToEveryMember) {
  for (const Type type : {kF32, kF16}) {
    for (const Size size : {kTiny, kLarge}) {
      for (const v1::Activation activation : {v1::ACTIVATION_GELU_TANH, v1::ACTIVATION_SILU}) {
        GemmCase gemm = Plain(size, {type, type, type}, Values::kFull);
        gemm.alpha = 0.25;
        gemm.beta = -1;
        gemm.in_place = true;
        gemm.d.storage = {.place = Place::kBuffer, .pad = 8};
        gemm.bias = Bias::kPerColumn;
        gemm.activation = activation;
        if (type == kF32) gemm.pre_activation = {type};
        CheckArray({gemm, gemm, gemm});
        gemm.batch = 3;
        Check(gemm);
      }
    }
  }
}

TEST_P(BatchedGemmTest, WindowsEveryMember) {
  GemmCase gemm = Batch(3, kTiny, {kF32, kF32, kF32});
  gemm.a.storage = {.margin = 1};
  gemm.b.storage = gemm.d.storage = {.place = Place::kDescribed, .margin = 2};
  Check(gemm);
}

TEST_P(BatchedGemmTest, MultipliesListsOfOneShape) {
  for (const Types types : kTypes) {
    for (const auto& [count, size] : {std::pair(40, kTiny), {9, kSmallAligned}, {2, kLarge}}) {
      GemmCase gemm = Plain(size, types, Values::kFull);
      gemm.b.transpose = v1::TRANSPOSE_TRANSPOSE;
      std::vector<GemmCase> gemms(count, gemm);
      CheckArray(gemms);

      // One problem is misaligned, and another accumulates in place.
      for (GemmCase& each : gemms) {
        each.a.storage = each.d.storage = kResident;
        each.beta = 1;
        each.c = {types.d};
      }
      gemms.front().in_place = true;
      gemms.back().a.storage.offset = gemms.back().d.storage.offset = 1;
      CheckArray(gemms);
    }
  }
}

TEST_P(BatchedGemmTest, MultipliesListsOfMixedShapesAndLayouts) {
  const auto any_storage = [&] {
    return Storage{.place = rng_() % 2 == 0 ? Place::kInline : Place::kBuffer,
                   .column_major = rng_() % 2 == 0,
                   .pad = Between(0, 2, rng_),
                   .offset = Between(0, 2, rng_)};
  };
  for (const Types types : kTypes) {
    for (const bool with_large : {false, true}) {
      std::vector<Size> sizes = {{0, 4, 4}, {4, 0, 4}, {4, 4, 0}, {1, 1, 1}, kSmallAligned};
      while (sizes.size() < 20) {
        sizes.push_back({Between(1, 70, rng_), Between(1, 70, rng_), Between(1, 40, rng_)});
      }
      if (with_large) sizes.insert(sizes.begin() + 7, kLarge);
      std::vector<GemmCase> gemms;
      for (const Size size : sizes) {
        GemmCase& gemm = gemms.emplace_back(Plain(size, types));
        gemm.a.storage = any_storage();
        gemm.b.storage = any_storage();
        gemm.d.storage = any_storage();
        gemm.alpha = -2;
        gemm.bias = static_cast<Bias>(Between(0, 2, rng_));
      }
      CheckArray(gemms);
    }
  }
}

}  // namespace
}  // namespace gemmd::test
