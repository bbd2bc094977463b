// Which launches a product becomes on Hopper. The conformance suite checks that plans are right.
#include "server/backend/cuda/plan/planner.h"

#include <array>
#include <string>

#include <absl/strings/str_join.h>
#include <gtest/gtest.h>

#include "gemmd/scale_ops.h"
#include "server/base/errors.h"
#include "tests/planned/picky_oracle.h"

namespace gemmd::server {
namespace {

using enum DataType;

struct Problem {
  int64_t side;
  DataType operands;
  DataType result;
  Recipe recipe = Recipe::kNone;
  bool b_along_k = true;
  Activation activation = Activation::kNone;
  int count = 1;
  int growth = 0;  // Of the side, from one product of the list to the next.
  Precision precision = Precision::kFull;
};

Operand Lines(Dataflow& flow, DataType type, Recipe recipe, int64_t lines, int64_t k,
              int64_t batch = 1) {
  Operand operand = {flow.AddTemporary(Layout::RowMajor(type, lines, k, batch)), recipe};
  if (operand.quantized()) {
    Layout scales = ops::PaddedCompactLayout(recipe, false, ScaleShapeOf(recipe, lines, k));
    scales.batch = batch;
    operand.scales = flow.AddTemporary(scales);
  }
  return operand;
}

std::string PlanOf(Dataflow& flow, Op op, const GpuTraits& gpu) {
  flow.steps.push_back({std::move(op)});
  PickyOracle oracle;
  const std::vector<Launch> launches = Plan(flow, gpu, oracle).value();
  std::vector<std::string_view> names;
  for (size_t i = 0; i < launches.size(); ++i) {
    const Op& step = flow.steps[i].op;
    constexpr std::string_view kKernels[] = {"general", "copy",     "lt",    "batched", "tiny",
                                             "mixed",   "few_rows", "split", "grouped", "weights"};
    names.push_back(std::holds_alternative<ops::Convert<View>>(step) ? "convert"
                    : std::holds_alternative<ops::Epilogue<View>>(step)
                        ? "epilogue"
                        : kKernels[static_cast<int>(launches[i].kernel)]);
  }
  return absl::StrJoin(names, " ");
}

std::string PlanOf(const Problem& problem, const GpuTraits& gpu = kHopper) {
  Dataflow flow;
  Gemm gemm = {{.accumulator = ops::AccumulatorFor({problem.result}),
                .activation = problem.activation,
                .precision = problem.precision}};
  for (int i = 0; i < problem.count; ++i) {
    const int64_t n = problem.side + i * problem.growth;
    const auto operand = [&] { return Lines(flow, problem.operands, problem.recipe, n, n); };
    gemm.products.push_back({operand(),
                             problem.b_along_k ? Transposed(operand()) : operand(),
                             {.d = flow.AddTemporary(Layout::RowMajor(problem.result, n, n))}});
  }
  return PlanOf(flow, gemm, gpu);
}

// BF16 rows against NVFP4 weights.
std::string PlanOfRows(int64_t m, bool weights_on_left, const GpuTraits& gpu = kHopper) {
  Dataflow flow;
  const Product product = {Lines(flow, kBF16, Recipe::kNone, m, 4096),
                           Transposed(Lines(flow, kF4E2M1, Recipe::kNvfp4, 4096, 4096)),
                           {.d = flow.AddTemporary(Layout::RowMajor(kBF16, m, 4096))}};
  return PlanOf(flow, Gemm{{}, {weights_on_left ? product.Transposed() : product}}, gpu);
}

// Two groups of 300 and 212 rows.
std::string PlanOfGroups(DataType rows, DataType weights, Recipe recipe, bool sizes_inline,
                         const GpuTraits& gpu = kHopper) {
  Dataflow flow;
  const GroupedGemm gemm = {
      {.a = Lines(flow, rows, IsFp8(rows) ? Recipe::kBlock1d : Recipe::kNone, 512, 1024),
       .offsets = flow.AddTemporary(Layout::RowMajor(kI64, 1, 3)),
       .d = flow.AddTemporary(Layout::RowMajor(kF32, 512, 1024))},
      {{Transposed(Lines(flow, weights, recipe, 1024, 1024, 2))}},
      sizes_inline ? std::vector<int64_t>{0, 300, 512} : std::vector<int64_t>()};
  return PlanOf(flow, gemm, gpu);
}

TEST(PlannerTest, GivesCublasWhatItTakesAsItStands) {
  EXPECT_EQ(PlanOf({4096, kBF16, kBF16}), "lt");
  EXPECT_EQ(PlanOf({33, kF32, kF32}), "lt");
  EXPECT_EQ(PlanOf({4096, kF8E4M3, kBF16, Recipe::kBlock1d}), "lt");
  EXPECT_EQ(PlanOf({.side = 64, .operands = kF16, .result = kF16, .count = 9}), "batched");
}

TEST(PlannerTest, RepacksOrDecodesLargeOperands) {
  EXPECT_EQ(PlanOf({.side = 4096, .operands = kF8E4M3, .result = kBF16, .b_along_k = false}),
            "convert lt");
  EXPECT_EQ(PlanOf({4096, kF8E4M3, kBF16, Recipe::kMxfp8}), "convert convert lt");
  EXPECT_EQ(PlanOf({4095, kBF16, kBF16}), "convert convert lt convert");
}

TEST(PlannerTest, FinishesWhatCublasCannotOrWouldGetWrong) {
  EXPECT_EQ(PlanOf({4096, kI8, kBF16, Recipe::kPerLine}), "lt epilogue");
  EXPECT_EQ(
      PlanOf({.side = 4096, .operands = kBF16, .result = kBF16, .activation = Activation::kSilu}),
      "lt epilogue");
  EXPECT_EQ(
      PlanOf({.side = 4096, .operands = kF32, .result = kF32, .activation = Activation::kGeluTanh}),
      "lt epilogue");
}

TEST(PlannerTest, FinishesLargeF64ProductsItself) {
  Problem problem = {
      .side = 2048, .operands = kF64, .result = kF64, .activation = Activation::kRelu};
  EXPECT_EQ(PlanOf(problem), "lt epilogue");
  problem.side = 256;
  EXPECT_EQ(PlanOf(problem), "lt");
}

TEST(PlannerTest, KeepsSmallAndWideIntegerProductsToOneLaunchOfOurs) {
  EXPECT_EQ(PlanOf({64, kF8E4M3, kBF16, Recipe::kMxfp8}), "general");
  EXPECT_EQ(PlanOf({4096, kI64, kI64}), "general");
  EXPECT_EQ(PlanOf({.side = 64, .operands = kI32, .result = kI32, .count = 9}), "general");
}

TEST(PlannerTest, SharesOneLaunchAmongSmallProducts) {
  EXPECT_EQ(PlanOf({7, kF32, kF32}), "tiny");
  EXPECT_EQ(PlanOf({.side = 8, .operands = kF64, .result = kF64, .count = 9}), "tiny");
  EXPECT_EQ(PlanOf({.side = 8, .operands = kBF16, .result = kF32, .count = 9, .growth = 31}),
            "mixed");
  EXPECT_EQ(PlanOf({.side = 8, .operands = kF16, .result = kF16, .count = 3, .growth = 400}),
            "lt mixed");
}

TEST(PlannerTest, ReadsNarrowWeightsAtTheirOwnSizeUntilDecodingThemOncePays) {
  EXPECT_EQ(PlanOfRows(1, false), "few_rows");
  EXPECT_EQ(PlanOfRows(16, true), "few_rows");
  EXPECT_EQ(PlanOfRows(17, true), "weights");
  EXPECT_EQ(PlanOfRows(512, false), "weights");
  EXPECT_EQ(PlanOfRows(4096, false), "convert lt");
  EXPECT_EQ(PlanOfRows(1, false, kAmpere), "convert lt");
}

TEST(PlannerTest, KeepsWeightsWithF32BlockScalesOnTensorCores) {
  const auto plan = [](DataType rows, Recipe recipe, int64_t m, bool along_k = true,
                       int64_t side = 4096) {
    Dataflow flow;
    const Operand weights = Lines(flow, kF8E4M3, Recipe::kBlock2d, side, side);
    const Product product = {Lines(flow, rows, recipe, m, side),
                             along_k ? Transposed(weights) : weights,
                             {.d = flow.AddTemporary(Layout::RowMajor(kBF16, m, side))}};
    return PlanOf(flow, Gemm{{}, {product}}, kHopper);
  };
  EXPECT_EQ(plan(kBF16, Recipe::kNone, 8192), "weights");
  EXPECT_EQ(plan(kF16, Recipe::kNone, 256, /*along_k=*/false), "convert weights");
  EXPECT_EQ(plan(kF4E2M1, Recipe::kMxfp4, 256), "convert weights");
  EXPECT_EQ(plan(kF8E4M3, Recipe::kBlock1d, 8, /*along_k=*/true, /*side=*/4098), "weights");
  EXPECT_EQ(plan(kF8E4M3, Recipe::kBlock1d, 64), "weights");
  EXPECT_EQ(plan(kF8E4M3, Recipe::kBlock1d, 4096), "lt");
}

TEST(PlannerTest, SplitsF32OnlyOnRequestAndWhereItPays) {
  Problem problem = {4096, kF32, kF32};
  EXPECT_EQ(PlanOf(problem), "lt");
  problem.precision = Precision::kSplit;
  EXPECT_EQ(PlanOf(problem), "split");
  EXPECT_EQ(PlanOf(problem, kAmpere), "lt");
  problem.side = 256;
  EXPECT_EQ(PlanOf(problem), "lt");
}

TEST(PlannerTest, SplitsNarrowOperandsThatOnlyF32Holds) {
  const auto plan = [](DataType rows, const GpuTraits& gpu = kHopper) {
    Dataflow flow;
    // The weights have a scale for each index of k.
    const Product product = {Lines(flow, rows, Recipe::kNone, 4096, 4096),
                             Lines(flow, kF8E4M3, Recipe::kPerLine, 4096, 4096),
                             {.d = flow.AddTemporary(Layout::RowMajor(kF32, 4096, 4096))}};
    return PlanOf(flow, Gemm{{}, {product}}, gpu);
  };
  EXPECT_EQ(plan(kBF16), "split");
  EXPECT_EQ(plan(kF32), "convert lt");
  EXPECT_EQ(plan(kBF16, kAmpere), "convert convert lt");
}

TEST(PlannerTest, GivesGroupsToTheFastestKernelThatTakesThem) {
  EXPECT_EQ(PlanOfGroups(kBF16, kBF16, Recipe::kNone, true), "grouped");
  EXPECT_EQ(PlanOfGroups(kF8E4M3, kF8E4M3, Recipe::kBlock2d, false), "grouped");
  EXPECT_EQ(PlanOfGroups(kBF16, kF4E2M1, Recipe::kMxfp4, false), "weights");
  EXPECT_EQ(PlanOfGroups(kBF16, kF8E4M3, Recipe::kBlock2d, true), "weights");
  EXPECT_EQ(PlanOfGroups(kF32, kF32, Recipe::kNone, true), "lt lt");
  EXPECT_EQ(PlanOfGroups(kF32, kF32, Recipe::kNone, false), "general");
}

TEST(PlannerTest, KeepsGroupsOnTensorCoresOutsideHopper) {
  EXPECT_EQ(PlanOfGroups(kBF16, kBF16, Recipe::kNone, true, kAmpere), "lt lt");
  EXPECT_EQ(PlanOfGroups(kBF16, kBF16, Recipe::kNone, false, kAmpere), "mixed");
  EXPECT_EQ(PlanOfGroups(kBF16, kF4E2M1, Recipe::kMxfp4, false, kAmpere), "convert mixed");
}

TEST(PlannerTest, SendsALargeResultToSharedMemoryInPanels) {
  auto copies = [](int64_t m) {
    Dataflow flow;
    auto shared = [&](int64_t rows, int64_t cols) {
      const Layout layout = Layout::RowMajor(kF32, rows, cols);
      return flow.Add(layout, {.bytes = layout.SpanBytes(), .buffer = 0, .on_host = true});
    };
    flow.steps.push_back(
        {Gemm{{}, {{{shared(m, 512)}, {shared(512, 1024)}, {.d = shared(m, 1024)}}}}});
    PickyOracle oracle;
    std::string orders;
    const std::vector<Launch> launches = Plan(flow, kHopper, oracle).value();
    for (const Launch& launch : launches)
      orders +=
          launch.kernel == Launch::Kernel::kCopy ? "thsa"[static_cast<int>(launch.order)] : '*';
    return orders;
  };
  // In turn, ahead, aside, and after all.
  EXPECT_EQ(copies(1024), "tt*t");
  EXPECT_EQ(copies(3072), "th*sh*sh*a");
}

TEST(PlannerTest, StopsWhenItIsInterruptedOrThePlanOutgrowsItsRequest) {
  // The members share their operands, so the request is small however many there are.
  const auto plan = [](int64_t members, Interrupt interrupt) {
    Dataflow flow;
    const Operand side = BroadcastBatch(Lines(flow, kI32, Recipe::kNone, 1, 1 << 30), members);
    const View d = flow.AddTemporary(Layout::RowMajor(kI32, 1, 1, members));
    flow.steps.push_back({Gemm{{.accumulator = kI32}, {{side, Transposed(side), {.d = d}}}}});
    PickyOracle oracle;
    return Plan(flow, kHopper, oracle, interrupt).status();
  };
  EXPECT_TRUE(plan(1 << 20, NeverInterrupt).ok());
  EXPECT_TRUE(absl::IsCancelled(plan(1 << 20, [] { return absl::CancelledError(); })));
  EXPECT_EQ(ReasonOf(plan(1 << 30, NeverInterrupt)), Reason::kLimitExceeded);
}

TEST(PlannerTest, ReducesAFewLongRowsInSegments) {
  const auto launches = [](const Layout& input) {
    Dataflow flow;
    flow.steps.push_back(
        {ops::Reduce<View>{.input = {flow.AddTemporary(input)},
                           .output = flow.AddTemporary(Layout::RowMajor(kF32, input.rows, 1))}});
    PickyOracle oracle;
    return Plan(flow, kHopper, oracle).value().size();
  };
  EXPECT_EQ(launches(Layout::RowMajor(kF32, 4, 1 << 20)), 2);
  EXPECT_EQ(launches(Layout::RowMajor(kF32, 4096, 1 << 20)), 1);
  EXPECT_EQ(launches(Layout::RowMajor(kF32, 4096, 4096)), 1);
  // Each thread then has a row to itself, so it takes many more rows to fill the GPU.
  EXPECT_EQ(launches(Layout::ColumnMajor(kF32, 4096, 4096)), 2);
}

std::string FamiliesOf(Dataflow flow, const GpuTraits& gpu = kHopper) {
  PickyOracle oracle;
  const std::vector<Launch> launches = Plan(flow, gpu, oracle).value();
  std::vector<std::string_view> names(launches.size());
  for (size_t i = 0; i < names.size(); ++i) names[i] = FamilyOf(flow.steps[i].op, launches[i]);
  return absl::StrJoin(names, " ");
}

TEST(PlannerTest, SelectsInsideTheProductOfManyQueries) {
  const auto search = [](DataType type, int64_t queries, Function adjustment) {
    constexpr int64_t kRows = 1 << 20;
    Dataflow flow;
    const auto matrix = [&](DataType of, int64_t cols) {
      return flow.AddTemporary(Layout::RowMajor(of, queries, cols));
    };
    const View product = matrix(kF32, kRows), scores = matrix(kF32, kRows);
    const View terms =
        Broadcast(flow.AddTemporary(Layout::RowMajor(kF32, 1, kRows)), 1, queries, kRows);
    const Operand table = Transposed(Lines(flow, type, Recipe::kNone, kRows, 128));
    flow.steps.push_back({Gemm{{}, {{{matrix(type, 128)}, table, {.d = product}}}}});
    flow.steps.push_back({ops::Elementwise<View>{adjustment, kF32, product, terms, scores}});
    flow.steps.push_back(
        {ops::TopK<View>{.input = scores, .scores = matrix(kF32, 9), .indices = matrix(kI64, 9)}});
    return flow;
  };
  EXPECT_EQ(FamiliesOf(search(kBF16, 100, Function::kMultiply)), "search");
  // Its first results would replace queries that it has yet to read.
  Dataflow in_place = search(kBF16, 100, Function::kMultiply);
  in_place.slots[std::get<Gemm>(in_place.steps[0].op).products[0].a.elements.slot].buffer = 0;
  in_place.slots[std::get<ops::TopK<View>>(in_place.steps[2].op).scores.slot].buffer = 0;
  EXPECT_EQ(FamiliesOf(in_place), "cublaslt top_k top_k");
  EXPECT_EQ(FamiliesOf(search(kF16, 5000, Function::kMultiply)), "search");
  EXPECT_EQ(FamiliesOf(search(kBF16, 1, Function::kMultiply)), "cublaslt top_k top_k");
  EXPECT_EQ(FamiliesOf(search(kF32, 100, Function::kMultiply)), "cublaslt top_k top_k");
  EXPECT_EQ(FamiliesOf(search(kBF16, 100, Function::kMultiply), kAmpere), "cublaslt top_k top_k");
  EXPECT_EQ(FamiliesOf(search(kBF16, 100, Function::kDivide)), "cublaslt elementwise top_k top_k");
}

TEST(PlannerTest, ReadsAQuantizersInputTwiceOnlyIfABlockCannotHoldIt) {
  const auto plan = [](Recipe recipe, const Layout& input) {
    Dataflow flow;
    flow.steps.push_back(
        {ops::Quantize<View>{.input = flow.AddTemporary(input),
                             .output = Lines(flow, kF8E4M3, recipe, input.rows, input.cols)}});
    return FamiliesOf(flow);
  };
  EXPECT_EQ(plan(Recipe::kPerLine, Layout::RowMajor(kBF16, 99, 4097)), "quantize");
  EXPECT_EQ(plan(Recipe::kBlock2d, Layout::RowMajor(kF32, 99, 50'000)), "quantize");
  EXPECT_EQ(plan(Recipe::kPerLine, Layout::RowMajor(kF32, 99, 50'000)), "amax quantize");
  EXPECT_EQ(plan(Recipe::kBlock2d, Layout::ColumnMajor(kF32, 99, 4097)), "amax quantize");
}

TEST(LibraryDefectsTest, ApplyByGpuVersionAndAlgorithm) {
  const auto strikes = [](int capability, int version, int64_t k, LtAlgorithmTraits algorithm) {
    const LtShape::Matrix f16 = {static_cast<int64_t>(kF16), k, 0, 256};
    return AnyStrikes(DefectsOf(capability, version), {64, 64, k, 1, f16, f16, {}, f16}, algorithm);
  };
  EXPECT_TRUE(strikes(90, 130100, 11528, {66, 30}));
  EXPECT_FALSE(strikes(90, 130100, 11528, {66, 29}));
  EXPECT_FALSE(strikes(90, 130100, 11520, {66, 30}));
  EXPECT_FALSE(strikes(90, 130100, 11528, {21, 30}));
  EXPECT_FALSE(strikes(90, 130800, 11528, {66, 30}));
  EXPECT_FALSE(strikes(80, 130100, 11528, {66, 30}));
  EXPECT_TRUE(strikes(100, 130800, 64, {66, 1}));
  EXPECT_TRUE(strikes(90, 130800, 1 << 30, {}));
}

TEST(PlannerTest, CutsLongWorkIntoSteps) {
  EXPECT_EQ(PlanOf({8192, kF64, kF64}), "lt");
  EXPECT_EQ(PlanOf({16384, kF64, kF64}), "lt lt");
  EXPECT_EQ(PlanOf({8192, kI64, kI64}), "general general general general");
  EXPECT_EQ(PlanOf({.side = 8192, .operands = kF32, .result = kF32, .count = 8}),
            "batched batched");
}

}  // namespace
}  // namespace gemmd::server
