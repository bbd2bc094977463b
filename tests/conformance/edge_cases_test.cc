// Faults that other GEMM libraries have had, cuBLAS among them, each reduced to a small input.
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class EdgeCaseTest : public ServerTest {
 protected:
  v1::GemmRequest Request(const Dense& a, const Dense& b, std::string_view more = "") {
    auto request = Parse<v1::GemmRequest>(more);
    *request.mutable_a() = Put(server(), a);
    *request.mutable_b() = Put(server(), b, {.column_major = true});
    return request;
  }

  template <typename Request>
  testing::AssertionResult Gives(const Request& request, const Dense& want, Real tolerance = 0) {
    const auto response = server().Call(request);
    return Right(Mismatch(Read(server(), response.d()), want,
                          std::vector<Real>(want.elements.size(), tolerance)))
           << " | kernel: " << response.stats().kernel();
  }
};
GEMMD_SERVER_SUITE(EdgeCaseTest);

TEST_P(EdgeCaseTest, BatchLongerThanAGridDimension) {
  constexpr int kCount = 65'537;
  constexpr int kBytes = 8 * 8 * 2;
  const auto members = [](int factor) {
    std::string bytes;
    for (int i = 0; i < 7; ++i) bytes += Pack(Filled(kF16, {8, 8}, factor * (i + 1)));
    while (std::ssize(bytes) < kCount * kBytes) bytes += bytes;
    return bytes.substr(0, size_t{kCount} * kBytes);
  };
  const std::string want = members(8);
  const std::string poison(want.size(), kPoison);
  const std::string d = server().Upload(poison);
  const std::string operands = absl::Substitute(
      R"(a {type: DATA_TYPE_F16 rows: 8 cols: 8 buffer {id: '$0'}}
         b {type: DATA_TYPE_F16 rows: 8 cols: 8 buffer {id: '$1'}} output {buffer {id: '$2'}})",
      server().Upload(members(1)), server().Upload(Pack(Filled(kF16, {8, 8}, 1))), d);

  auto strided = Parse<v1::GemmStridedBatchedRequest>(operands);
  strided.set_batch_count(kCount);
  strided.mutable_b()->set_batch_stride(0);
  std::string kernel = server().Call(strided).stats().kernel();
  EXPECT_TRUE(Right(ByteMismatch(server().Download(d), want))) << " strided, " << kernel;

  server().Write(d, poison);
  auto problem = Parse<v1::GemmProblem>(operands);
  v1::GemmArrayRequest array;
  for (int i = 0; i < kCount; ++i) {
    // Out of order, so that the list is not a strided batch in disguise.
    const int offset = i * 3 % kCount * kBytes;
    problem.mutable_a()->mutable_buffer()->set_offset(offset);
    problem.mutable_output()->mutable_buffer()->set_offset(offset);
    *array.add_problems() = problem;
  }
  kernel = server().Call(array).stats().kernel();
  EXPECT_TRUE(Right(ByteMismatch(server().Download(d), want))) << " array, " << kernel;
}

TEST_P(EdgeCaseTest, EachViewMisalignedInTurn) {
  for (const int64_t n : {64, 128}) {
    for (int moved = 0; moved < 4; ++moved) {
      Case(absl::StrCat("n = ", n, ", view ", moved), [&] {
        const auto storage = [&](int view) {
          return Storage{.place = Place::kBuffer, .offset = view == moved ? 1 : 0};
        };
        v1::GemmRequest request;
        *request.mutable_a() = Put(server(), Filled(kF16, {n, n}, 1), storage(0));
        *request.mutable_b() = Put(server(), Filled(kF16, {n, n}, 1), storage(1));
        *request.mutable_bias() = Put(server(), Filled(kF16, {1, n}, 1), storage(2));
        *request.mutable_output() = Destination(server(), kF16, {n, n}, storage(3)).output();
        EXPECT_TRUE(Gives(request, Filled(kF16, {n, n}, n + 1)));
      });
    }
  }
}

TEST_P(EdgeCaseTest, OperandAndResultAreColumnBlocksOfOneMatrix) {
  for (const int64_t n : {5, 128}) {
    Dense whole = Random(kF32, {n, 3 * n}, Values::kSmallIntegers, rng_);
    const Dense b = Random(kF32, {n, n}, Values::kSmallIntegers, rng_);
    const std::string id = server().Upload(Pack(whole));
    auto request = Parse<v1::GemmRequest>(absl::Substitute(
        R"(a {type: DATA_TYPE_F32 rows: $1 cols: $1 leading_dimension: $2 buffer {id: '$0'}}
           output {leading_dimension: $2 buffer {id: '$0' offset: $3}})",
        id, n, 3 * n, 4 * n));
    *request.mutable_b() = Put(server(), b);
    server().Call(request);

    const Dense a = Exact(kF32, {n, n}, [&](At at) { return whole[at]; });
    const Dense d = Multiply({.a = a, .b = b, .result = kF32}).values;
    ForEach(d.shape, [&](At at) { whole[{0, at.i, n + at.j}] = d[at]; });
    const std::string bytes = server().Download(id);
    const Dense got =
        Exact(kF32, whole.shape, [&](At at) { return Load(kF32, bytes, whole.Index(at)); });
    EXPECT_TRUE(Right(Mismatch(got, whole)));
  }
}

TEST_P(EdgeCaseTest, StrideZeroBroadcastsAnOperand) {
  const auto request = Parse<v1::GemmStridedBatchedRequest>(R"(
      batch_count: 3 a {rows: 2 cols: 2 batch_stride: 0 values: [1, 2, 3, 4]}
      b {rows: 2 cols: 2 values: [1, 0, 0, 1, 2, 0, 0, 2, 3, 0, 0, 3]})");
  EXPECT_TRUE(Gives(
      request, Exact(kF64, {2, 2, 3}, [](At at) { return (at.b + 1) * (2 * at.i + at.j + 1); })));
}

TEST_P(EdgeCaseTest, EmptySumStillWritesTheResult) {
  const Shape shape{1, 43'200, 10};
  for (const int beta : {0, 2}) {
    auto request = Parse<v1::GemmStridedBatchedRequest>(absl::Substitute(
        R"(batch_count: 10 beta {real: $0} a {type: DATA_TYPE_F32 rows: 1}
           b {type: DATA_TYPE_F32 cols: 43200})",
        beta));
    const Destination d(server(), Filled(kF32, shape, 7), kResident);
    *request.mutable_c() = d.operand();
    *request.mutable_output() = d.output();
    EXPECT_TRUE(Gives(request, Filled(kF32, shape, 7 * beta)));
  }
  GemmCase gemm = Plain({6, 9, 0}, {kF16, kF16, kF16});
  gemm.bias = Bias::kPerRow;
  gemm.activation = v1::ACTIVATION_SILU;
  gemm.pre_activation = {kF32};
  Check(gemm);
}

TEST_P(EdgeCaseTest, ZeroScalarsLeaveNanUnread) {
  for (const Type type : {kF64, kF32, kBf16, kC64}) {
    for (const int64_t n : {4, 128}) {
      for (const std::string zero : {"real: 0", "matrix {rows: 1 cols: 1 values: 0}"}) {
        Case(absl::StrCat(Name(type), ", n = ", n, ", ", zero), [&] {
          const auto all = [&](Real value) { return Filled(type, {n, n}, value); };
          v1::GemmRequest request = Request(all(1), all(1), "beta {" + zero + "}");
          *request.mutable_c() = Put(server(), all(kNan));
          EXPECT_TRUE(Gives(request, all(n)));

          request = Request(all(kNan), all(kInf), "alpha {" + zero + "} beta {real: 2}");
          *request.mutable_c() = Put(server(), all(3));
          EXPECT_TRUE(Gives(request, all(6)));
        });
      }
    }
  }
}

TEST_P(EdgeCaseTest, NothingToDoSucceeds) {
  CheckArray(std::vector(3, Plain({0, 4, 4}, {kF32, kF32, kF32})));
  for (const Size size : {Size{0, 4, 4}, Size{4, 0, 4}, Size{0, 0, 0}}) {
    GemmCase gemm = Plain(size, {kF32, kF32, kF32});
    Check(gemm);
    gemm.d.storage.place = Place::kNewBuffer;
    Check(gemm);
  }
  GemmCase no_members = Plain(kTiny, {kF32, kF32, kF32});
  no_members.batch = 0;
  Check(no_members);
  EXPECT_EQ(server().Call(v1::GemmArrayRequest()).results_size(), 0);
  EXPECT_EQ(server().Call(v1::ExecuteRequest()).results_size(), 0);
}

TEST_P(EdgeCaseTest, PartialSumsAreWiderThanTheResult) {
  constexpr int64_t kK = 16'384;
  const Dense b = Exact(kF16, {kK, 16}, [](At at) { return at.i < kK / 2 ? 16 : -16; });
  EXPECT_TRUE(Gives(Request(Filled(kF16, {16, kK}, 16), b), Filled(kF16, {16, 16}, 0)));
}

TEST_P(EdgeCaseTest, Fp8SumsKeepSmallTermsAfterALargeOne) {
  const Dense a = Exact(kE4m3, {16, 4096}, [](At at) { return at.j == 0 ? 256 : 1; });
  EXPECT_TRUE(Gives(Request(a, Transposed(a)), Filled(kF32, {16, 16}, 69'631), 0.005 * 69'631));
}

TEST_P(EdgeCaseTest, RaggedScaleTiles) {
  const auto operand = [&](int last_scale) {
    const Quantized ones{kBlock2d, false, Filled(kE4m3, {144, 256}, 1),
                         Exact(kF32, {2, 2}, [&](At at) { return at.i == 0 ? 1 : last_scale; })};
    return Put(server(), ones, {}, ScaleForm::kUnpadded);
  };
  auto request = Parse<v1::GemmRequest>("transpose_b: TRANSPOSE_TRANSPOSE");
  *request.mutable_a() = operand(2);
  *request.mutable_b() = operand(4);
  EXPECT_TRUE(Gives(request, Exact(kF32, {144, 144}, [](At at) {
                      return 256 * (at.i < 128 ? 1 : 2) * (at.j < 128 ? 1 : 4);
                    })));
}

TEST_P(EdgeCaseTest, RowsMoreThanTwoGibibytesApart) {
  constexpr int64_t kRowBytes = (int64_t{1} << 31) + 4096;
  constexpr int64_t kK = 256;
  constexpr int64_t kN = 4096;
  v1::CreateBufferRequest create;
  create.set_bytes(kRowBytes + 2 * (kK + kN));
  const std::string id = server().Call(create).buffer().id();
  for (const int row : {0, 1}) {
    server().Write(id, Pack(Filled(kF16, {1, kK}, row + 1)), row * kRowBytes);
  }
  auto request = Parse<v1::GemmRequest>(absl::Substitute(
      R"(a {type: DATA_TYPE_F16 rows: 2 cols: $1 leading_dimension: $2 buffer {id: '$0'}}
         output {leading_dimension: $2 buffer {id: '$0' offset: $3}})",
      id, kK, kRowBytes / 2, 2 * kK));
  *request.mutable_b() = Put(server(), Filled(kF16, {kK, kN}, 1));
  v1::Op copy;
  *copy.mutable_convert()->mutable_input() = server().Call(request).d();
  EXPECT_TRUE(Right(Mismatch(Read(server(), server().Run(copy).convert().output()),
                             Exact(kF16, {2, kN}, [](At at) { return kK * (at.i + 1); }))));
}

TEST_P(EdgeCaseTest, Fp8WithAZeroScaleOffSixteenBytesAndAnAddend) {
  for (const int scale : {0, 2}) {
    const Dense ones = Filled(kE4m3, {128, 128}, 1);
    v1::GemmRequest request = Request(ones, ones, "beta {real: 1}");
    *request.mutable_c() = Put(server(), Filled(kBf16, {128, 128}, 8));
    for (v1::Matrix* operand : {request.mutable_a(), request.mutable_b()}) {
      operand->mutable_scales()->set_recipe(kPerTensor);
      *operand->mutable_scales()->mutable_matrix() =
          Put(server(), Filled(kF32, {}, scale), {.place = Place::kBuffer, .offset = 1});
    }
    EXPECT_TRUE(Gives(request, Filled(kBf16, {128, 128}, 128 * scale * scale + 8)));
  }
}

TEST_P(EdgeCaseTest, Int8WithAnExtentAbove65536) {
  for (const Size size : {Size{65'552, 4, 16}, Size{4, 65'552, 16}}) {
    GemmCase gemm = Plain(size, {kI8, kI8, kI32}, Values::kFull);
    gemm.b.storage.column_major = true;
    Check(gemm);
  }
}

TEST_P(EdgeCaseTest, Int8SumsWrapPast32Bits) {
  constexpr int64_t kK = 131'072 + 16;
  const Dense a = Filled(kI8, {4, kK}, -128);
  EXPECT_TRUE(Gives(Request(a, Transposed(a)), Filled(kI32, {4, 4}, Wrap(kI32, kK * 128 * 128))));
}

}  // namespace
}  // namespace gemmd::test
