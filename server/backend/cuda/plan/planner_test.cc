// Which launches a product becomes on Hopper. The conformance suite checks that plans are right.
#include "server/backend/cuda/plan/planner.h"

#include <string>

#include <absl/strings/str_join.h>
#include <gtest/gtest.h>

#include "gemmd/scale_ops.h"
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
};

std::string PlanOf(const Problem& problem) {
  const int64_t n = problem.side;
  Program program;
  const auto operand = [&] {
    Operand lines = {program.AddTemporary(Layout::RowMajor(problem.operands, n, n)),
                     problem.recipe};
    if (lines.quantized()) {
      lines.scales = program.AddTemporary(
          ops::PaddedCompactLayout(lines.recipe, false, ScaleShapeOf(lines.recipe, n, n)));
    }
    return lines;
  };
  Gemm gemm = {
      {.accumulator = ops::AccumulatorFor({problem.result}), .activation = problem.activation}};
  for (int i = 0; i < problem.count; ++i) {
    gemm.products.push_back({operand(),
                             problem.b_along_k ? Transposed(operand()) : operand(),
                             {.d = program.AddTemporary(Layout::RowMajor(problem.result, n, n))}});
  }
  program.steps.push_back({gemm});

  PickyOracle oracle;
  const std::vector<Launch> launches = Plan(program, kHopper, oracle);
  std::vector<std::string_view> names;
  for (size_t i = 0; i < launches.size(); ++i) {
    const Op& op = program.steps[i].op;
    names.emplace_back(launches[i].kernel == Launch::Kernel::kCublasLt        ? "lt"
                       : launches[i].kernel == Launch::Kernel::kCublasBatched ? "batched"
                       : std::holds_alternative<Gemm>(op)                     ? "general"
                       : std::holds_alternative<ops::Convert<View>>(op)       ? "convert"
                                                                              : "epilogue");
  }
  return absl::StrJoin(names, " ");
}

TEST(PlannerTest, GivesCublasWhatItTakesAsItStands) {
  EXPECT_EQ(PlanOf({4096, kBF16, kBF16}), "lt");
  EXPECT_EQ(PlanOf({7, kF32, kF32}), "lt");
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

TEST(PlannerTest, KeepsSmallAndWideIntegerProductsToOneLaunchOfOurs) {
  EXPECT_EQ(PlanOf({64, kF8E4M3, kBF16, Recipe::kMxfp8}), "general");
  EXPECT_EQ(PlanOf({4096, kI64, kI64}), "general");
  EXPECT_EQ(PlanOf({.side = 64, .operands = kI32, .result = kI32, .count = 9}), "general");
}

}  // namespace
}  // namespace gemmd::server
