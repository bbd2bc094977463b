// Each launch function against the CPU backend, on inputs whose results are exact. The conformance
// suite judges the arithmetic; this is about addresses, and is short enough for compute-sanitizer.
#include "gemmd/kernels/general_gemm.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/swizzle.h"
#include "kernels/tests/kernel_test.h"
#include "kernels/tests/mirror.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

namespace cpu = server::cpu;
using enum DataType;
using ops::ScaleMove;

struct Form {
  int64_t batch;
  int64_t rows;
  int64_t cols;
  bool column_major;
  int skew;  // Also the padding of the leading dimension.

  Layout Of(DataType type) const { return Of(type, rows, cols); }
  Layout Of(DataType type, int64_t m, int64_t n) const {
    Layout layout = column_major ? Layout::ColumnMajor(type, m + skew, n, batch)
                                 : Layout::RowMajor(type, m, n + skew, batch);
    layout.rows = m;
    layout.cols = n;
    return layout;
  }
};

// Aligned and ragged. Extents are even, as E2M1 needs.
constexpr Form kForms[] = {{1, 2, 2, false, 0},    {1, 128, 256, false, 0}, {2, 34, 160, false, 0},
                           {2, 130, 70, false, 2}, {1, 64, 128, true, 0},   {2, 38, 134, true, 2}};

constexpr Recipe kRecipes[] = {Recipe::kPerTensor, Recipe::kPerLine, Recipe::kBlock1d,
                               Recipe::kBlock2d,   Recipe::kMxfp8,   Recipe::kMxfp4,
                               Recipe::kNvfp4};

struct Move {
  ScaleMove move;
  Recipe recipe;
  bool columnwise;
};

constexpr Move kMoves[] = {{ScaleMove::kSwizzle, Recipe::kNvfp4, false},
                           {ScaleMove::kSwizzle, Recipe::kMxfp8, true},
                           {ScaleMove::kUnswizzle, Recipe::kMxfp8, false},
                           {ScaleMove::kUnswizzle, Recipe::kMxfp8, true},
                           {ScaleMove::kBlock1dToMxfp8, Recipe::kBlock1d, false},
                           {ScaleMove::kBlock2dToMxfp8, Recipe::kBlock2d, false}};

// Calls `f(mirror, form, item)` for each form and item, up to the first failure.
template <typename Items, typename F>
void ForEach(const Items& items, F f) {
  for (const auto& item : items) {
    for (const Form& form : kForms) {
      SCOPED_TRACE(testing::Message()
                   << "item " << &item - std::data(items) << ", form " << &form - kForms);
      Mirror mirror;
      f(mirror, form, item);
      if (testing::Test::HasFailure()) return;
    }
  }
}

template <typename Op>
void Check(const Mirror& mirror, const Op& op) {
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
  cpu::Run(op);
  mirror.ExpectSame();
}

ops::Results<Tensor> ResultsOf(Mirror& mirror, const Form& form, DataType type) {
  Tensor bias = mirror.Input(form.Of(type, 1, form.cols), form.skew);
  bias.rows = form.rows;
  bias.row_stride = 0;
  return {mirror.Input(form.Of(type), form.skew), bias, mirror.Output(form.Of(type), form.skew),
          mirror.Output(form.Of(type))};
}

ops::Arithmetic<Tensor> ArithmeticOf(DataType type) {
  return {.accumulator = ops::AccumulatorFor({type}), .beta = ops::Coefficient<Tensor>::Of(2)};
}

// Lines run along the contiguous axis. `make` gives each part its memory.
template <typename Make>
ScaledTensor ScaledOf(const Form& form, Recipe recipe, Make make) {
  ScaledTensor matrix = {make(form.Of(HasFp4Elements(recipe) ? kF4E2M1 : kF8E4M3), form.skew),
                         recipe, form.column_major, HasByteScales(recipe) && form.batch == 2};
  Layout scales = matrix.swizzled ? ops::TiledLayout(recipe, matrix.lines(), matrix.depth())
                                  : ops::PaddedCompactLayout(
                                        recipe, matrix.columnwise,
                                        ScaleShapeOf(recipe, matrix.lines(), matrix.depth()));
  scales.batch = form.batch;
  matrix.scales = make(scales, 0);
  if (recipe == Recipe::kNvfp4)
    matrix.multiplier = make(Layout::RowMajor(kF32, 1, 1, form.batch), 0);
  return matrix;
}

ScaledTensor ScaledInput(Mirror& mirror, const Form& form, Recipe recipe) {
  return ScaledOf(form, recipe,
                  [&](const Layout& layout, int skew) { return mirror.Input(layout, skew); });
}

// A count that starts at zero.
Tensor Counter(Mirror& mirror, DataType type) {
  return mirror.Input(Layout::RowMajor(type, 1, 1), 0, 0, 0);
}

// Bytes are told apart by their value, and floats by their exponent.
Tensor ScaleInput(Mirror& mirror, Layout layout, int skew) {
  if (layout.type != kF32) layout.type = kU8;
  return mirror.Input(layout, skew, 1, 255);
}

ops::ScaleArray<Tensor> ArrayOf(Mirror& mirror, const Form& form, const Move& move) {
  auto [input, output, unused, counted_lines] =
      ops::GroupMember(move.move, move.recipe, move.columnwise, 3 * form.rows, 8 * form.cols);
  input.batch = output.batch = form.batch;
  return {ScaleInput(mirror, input, form.skew), mirror.Output(output, form.skew),
          input.type == kF32 ? Counter(mirror, kI64) : Tensor{}, counted_lines};
}

TEST_F(KernelTest, GeneralGemm) {
  constexpr DataType kTypes[] = {kF32, kF16, kF64, kI8, kI64, kC64, kC128};
  ForEach(kTypes, [](Mirror& mirror, const Form& form, DataType type) {
    const int64_t k = form.skew == 0 ? 64 : 37;
    const ops::Product<Tensor> product = {{mirror.Input(form.Of(type, form.rows, k), form.skew)},
                                          {mirror.Input(form.Of(type, k, form.cols), form.skew)},
                                          ResultsOf(mirror, form, type)};
    mirror.Upload();
    GEMMD_EXPECT_CUDA(GeneralGemm(ArithmeticOf(type), product.Map(mirror), nullptr));
    cpu::Multiply(ArithmeticOf(type), product);
    mirror.ExpectSame();
  });
}

TEST_F(KernelTest, GeneralGemmOfAListOfQuantizedProducts) {
  Mirror mirror;
  std::vector<ops::Product<Tensor>> products;
  std::vector<ops::Product<Tensor>> twins;
  for (const Recipe recipe : kRecipes) {
    for (const Form& form : kForms) {
      Form result = form;
      result.cols = 5;
      products.push_back({ScaledInput(mirror, form, recipe),
                          {mirror.Input(form.Of(kBF16, form.cols, 5))},
                          ResultsOf(mirror, result, kF32)});
      twins.push_back(products.back().Map(mirror));
    }
  }
  const WorkList list = PackGeneralGemm(twins);
  const void* table = mirror.Table(list.table);
  mirror.Upload();
  GEMMD_EXPECT_CUDA(GeneralGemm(ArithmeticOf(kF32), list, table, nullptr));
  for (const auto& product : products) cpu::Multiply(ArithmeticOf(kF32), product);
  mirror.ExpectSame();
}

TEST_F(KernelTest, EpilogueAndElementwise) {
  constexpr DataType kTypes[] = {kF32, kBF16, kF64, kI16, kC64};
  ForEach(kTypes, [](Mirror& mirror, const Form& form, DataType type) {
    const auto arithmetic = ArithmeticOf(type);
    const Tensor x = mirror.Input(form.Of(arithmetic.accumulator), form.skew);
    const Tensor factor = IsInteger(type) ? Tensor{} : mirror.Input(form.Of(kF32));
    const ops::Results<Tensor> results = ResultsOf(mirror, form, type);
    Check(mirror, ops::Epilogue<Tensor>{arithmetic, x, {factor}, results});
    Check(mirror, ops::Elementwise<Tensor>{Function::kMultiply, arithmetic.accumulator, x,
                                           results.bias, results.d});
  });
}

TEST_F(KernelTest, AddsAndMultipliesMatricesOfOneType) {
  constexpr DataType kTypes[] = {kF32, kF16, kBF16};
  ForEach(kTypes, [](Mirror& mirror, const Form& form, DataType type) {
    for (const Layout& layout : {form.Of(type), Layout::RowMajor(type, form.rows, 264, 2)}) {
      for (const Function function : {Function::kAdd, Function::kMultiply}) {
        Check(mirror, ops::Elementwise<Tensor>{function, kF32, mirror.Input(layout, form.skew),
                                               mirror.Input(layout), mirror.Output(layout)});
      }
    }
  });
}

TEST_F(KernelTest, Convert) {
  constexpr std::pair<DataType, DataType> kPairs[] = {
      {kF32, kBF16}, {kU8, kU8}, {kF16, kF64}, {kF4E2M1, kF4E2M1}, {kF32, kF8E5M2}, {kC64, kC128}};
  ForEach(kPairs, [](Mirror& mirror, Form form, std::pair<DataType, DataType> types) {
    const Tensor input = mirror.Input(form.Of(types.first), form.skew);
    for (const bool column_major : {false, true}) {
      form.column_major = column_major;
      Check(mirror, ops::Convert<Tensor>{{input}, mirror.Output(form.Of(types.second), form.skew)});
      // A larger output, which is padded with zeros.
      Check(mirror,
            ops::Convert<Tensor>{
                {input}, mirror.Output(form.Of(types.second, form.rows + 6, form.cols + 32))});
    }
  });
}

TEST_F(KernelTest, Dequantize) {
  ForEach(kRecipes, [](Mirror& mirror, const Form& form, Recipe recipe) {
    const ScaledTensor input = ScaledInput(mirror, form, recipe);
    for (const DataType type : {kBF16, kF32}) {
      Check(mirror, ops::Convert<Tensor>{input, mirror.Output(form.Of(type), form.skew)});
    }
  });
}

// As the planner decodes an operand for the library: into padded rows, from rows of any alignment.
TEST_F(KernelTest, DecodesNarrowRowsIntoLargerOnes) {
  for (const DataType type : {kF8E4M3, kF8E5M2, kI8}) {
    for (const int64_t cols : {257, 258, 260, 264}) {
      Mirror mirror;
      const Tensor input = mirror.Input(Layout::RowMajor(type, 67, cols, 2), 0, -9, 9);
      const Tensor scales = mirror.Input(Layout::RowMajor(kF32, 67, 3, 2));
      for (const ScaledTensor& matrix :
           {ScaledTensor{input}, ScaledTensor{input, Recipe::kBlock1d, false, false, scales}}) {
        Check(mirror,
              ops::Convert<Tensor>{matrix, mirror.Output(Layout::RowMajor(kF16, 72, 272, 2))});
      }
    }
  }
}

TEST_F(KernelTest, AmaxAndQuantize) {
  ForEach(kRecipes, [](Mirror& mirror, const Form& form, Recipe recipe) {
    for (const DataType type : {kBF16, kF32}) {
      ops::Quantize<Tensor> op = {
          .input = mirror.Input(form.Of(type), form.skew, -1000, 1000),
          .output = ScaledOf(form, recipe, [&](const Layout& layout, int skew) {
            return mirror.Output(layout, skew);
          })};
      if (recipe == Recipe::kPerLine || recipe == Recipe::kBlock2d) {
        ASSERT_TRUE(QuantizeTakes(op));
        Check(mirror, op);
      }
      const Recipe grouping = recipe == Recipe::kNvfp4 ? Recipe::kPerTensor : recipe;
      if (!HasBlocks(grouping) || grouping == Recipe::kBlock2d) {
        const ScaleShape shape = ScaleShapeOf(grouping, op.output.lines(), op.output.depth());
        op.amax = mirror.Output(Layout::RowMajor(kF32, shape.lines, shape.blocks, form.batch));
        Check(mirror, ops::Amax<Tensor>{
                          grouping, form.column_major ? Transposed(op.input) : op.input, op.amax});
      }
      Check(mirror, op);
    }
  });
}

TEST_F(KernelTest, QuantizesLinesOfAnyLengthThatABlockHolds) {
  for (const int64_t cols : {1, 31, 1026, 4096, 20001, 32768, 32776}) {
    for (const DataType type : {kF8E5M2, kI8}) {
      Mirror mirror;
      const ops::Quantize<Tensor> op = {
          .input = mirror.Input(Layout::RowMajor(kF16, 5, cols), 0, -1000, 1000),
          .output = {.elements = mirror.Output(Layout::RowMajor(type, 5, cols)),
                     .recipe = Recipe::kPerLine,
                     .scales = mirror.Output(Layout::RowMajor(kF32, 5, 1))}};
      Store(op.input, 0, 4, cols - 1, -30000.0);
      ASSERT_EQ(QuantizeTakes(op), cols <= 32768);
      if (QuantizeTakes(op)) Check(mirror, op);
    }
  }
}

TEST_F(KernelTest, AddRmsNorm) {
  constexpr DataType kTypes[] = {kF32, kBF16};
  ForEach(kTypes, [](Mirror& mirror, const Form& form, DataType type) {
    // Every sum is 4, so the norm is exact.
    Check(mirror, ops::AddRmsNorm<Tensor>{.x = mirror.Input(form.Of(type), form.skew, 1, 1),
                                          .residual = mirror.Input(form.Of(type), 0, 3, 3),
                                          .weight = ResultsOf(mirror, form, type).bias,
                                          .output = mirror.Output(form.Of(type), form.skew),
                                          .sum = mirror.Output(form.Of(type))});
  });
}

TEST_F(KernelTest, TopK) {
  constexpr DataType kTypes[] = {kF16, kI64};
  ForEach(kTypes, [](Mirror& mirror, const Form& form, DataType type) {
    for (const int64_t segments : {1, 3}) {
      const int64_t k = std::min<int64_t>(form.cols, 100);
      Check(mirror, ops::TopK<Tensor>{
                        .input = mirror.Input(form.Of(type, 3, 25 * form.cols), form.skew, 1, 999),
                        .scores = mirror.Output(form.Of(type, 3, segments * k), form.skew),
                        .indices = mirror.Output(form.Of(kI64, 3, segments * k)),
                        .first_index = 7,
                        .segments = segments});
    }
  });
}

TEST_F(KernelTest, TopKOfScaledAndMaskedScoresInAnyOrder) {
  // The last moves in vectors, and its second segment starts within one.
  for (const auto [type, cols] : {std::pair{kF32, 40003}, {kF64, 40003}, {kF32, 40004}}) {
    for (const int64_t k : {1, 512, 700, ops::kMaxTopK}) {
      Mirror mirror;
      auto each_row = [](Tensor row) {
        row.rows = 4;
        row.row_stride = 0;
        return row;
      };
      Tensor hidden = each_row(mirror.Input(Layout::RowMajor(type, 1, cols), 0, -7, -7));
      hidden.col_stride = 0;
      const ops::TopK<Tensor> op = {
          .input = mirror.Input(Layout::RowMajor(type, 4, cols), 0, -99999, 99999),
          .scores = mirror.Output(Layout::RowMajor(type, 4, 2 * k)),
          .indices = mirror.Output(Layout::RowMajor(kI64, 4, 2 * k)),
          .segments = 2,
          .scale = each_row(mirror.Input(Layout::RowMajor(kF32, 1, cols), cols % 2, 1, 2)),
          .mask = each_row(mirror.Input(Layout::RowMajor(kU8, 1, cols), 0, 0, 3)),
          .hidden = hidden};
      // Every element of a rising row qualifies, and a row of zeros is all ties.
      for (int64_t j = 0; j < cols; ++j) {
        Store(op.input, 0, 1, j, static_cast<double>(j));
        Store(op.input, 0, 2, j, j % 2 ? 0.0 : -0.0);
        Store(op.input, 0, 3, j, -static_cast<double>(j));
      }
      Check(mirror, op);
    }
  }
}

TEST_F(KernelTest, MoveScales) {
  ForEach(kMoves, [](Mirror& mirror, const Form& form, const Move& move) {
    const ops::ScaleArray<Tensor> array = ArrayOf(mirror, form, move);
    mirror.Upload();
    GEMMD_EXPECT_CUDA(MoveScales(move.move, array.Map(mirror), nullptr));
    cpu::Move(move.move, array);
    mirror.ExpectSame();
  });
}

TEST_F(KernelTest, MoveScalesOfAList) {
  for (const Move& move : kMoves) {
    SCOPED_TRACE(&move - kMoves);
    Mirror mirror;
    std::vector<ops::ScaleArray<Tensor>> arrays;
    std::vector<ops::ScaleArray<Tensor>> twins;
    for (int i = 0; i < 40; ++i) {
      arrays.push_back(ArrayOf(mirror, kForms[i % std::size(kForms)], move));
      twins.push_back(arrays.back().Map(mirror));
    }
    const WorkList list = PackScaleArrays(move.move, twins);
    const void* table = mirror.Table(list.table);
    mirror.Upload();
    GEMMD_EXPECT_CUDA(MoveScales(move.move, list, table, nullptr));
    for (const auto& array : arrays) cpu::Move(move.move, array);
    mirror.ExpectSame();
  }
}

cudaGraphExec_t Capture(const ops::ScaleGroup<Tensor>& group) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replayable = nullptr;
  GEMMD_EXPECT_CUDA(cudaStreamCreate(&stream));
  GEMMD_EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  GEMMD_EXPECT_CUDA(Launch(group, stream));
  GEMMD_EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  GEMMD_EXPECT_CUDA(cudaGraphInstantiate(&replayable, graph));
  GEMMD_EXPECT_CUDA(cudaGraphDestroy(graph));
  GEMMD_EXPECT_CUDA(cudaStreamDestroy(stream));
  return replayable;
}

TEST_F(KernelTest, ACapturedGroupFollowsNewDimensionsAndRefusesBadOnes) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  const struct {
    std::vector<int64_t> rows;  // Of the last members; the others are empty.
    bool fits;
  } replays[] = {{{128, 0, 200, 1}, true},
                 {{1, 300, 0, 77}, true},
                 {{0}, true},
                 {{500, 501}, false},                   // More rows than their bound.
                 {std::vector<int64_t>(30, 1), false},  // More tiles than the output has.
                 {{128, -1}, false},
                 {{kHuge, kHuge, kHuge, kHuge}, false},
                 {{1000}, true}};
  for (const Move& move : kMoves) {
    // The longer group takes a thread block two steps to measure.
    for (const int64_t count : {30, 300}) {
      Mirror mirror;
      const Layout scales = Layout::RowMajor(ScaleTypeOf(move.recipe), 1, 16'384);
      const ops::ScaleGroup<Tensor> group = {
          .move = move.move,
          .recipe = move.recipe,
          .columnwise = move.columnwise,
          .count = count,
          .rows = 1000,
          .cols = 160,
          .member_rows = mirror.Input(Layout::RowMajor(kI64, 1, count)),
          .input = ScaleInput(mirror, scales, 0),
          .output = mirror.Output(Layout::RowMajor(kU8, 1, scales.cols)),
          .inexact = scales.type == kF32 ? Counter(mirror, kI64) : Tensor{},
          .fault = Counter(mirror, kI32)};
      cudaGraphExec_t graph = Capture(group.Map(mirror));
      for (const auto& replay : replays) {
        SCOPED_TRACE(testing::Message() << "move " << &move - kMoves << ", " << count
                                        << " members, replay " << &replay - replays);
        auto* rows = static_cast<int64_t*>(group.member_rows.data);
        std::fill_n(rows, count, 0);
        std::ranges::copy_backward(replay.rows, rows + count);
        mirror.Upload();
        GEMMD_EXPECT_CUDA(cudaGraphLaunch(graph, nullptr));
        cpu::Run(group);
        EXPECT_EQ(*static_cast<int32_t*>(group.fault.data) == 0, replay.fits);
        mirror.ExpectSame();
      }
      GEMMD_EXPECT_CUDA(cudaGraphExecDestroy(graph));
      if (HasFailure()) return;
    }
  }
}

}  // namespace
}  // namespace gemmd::kernels
