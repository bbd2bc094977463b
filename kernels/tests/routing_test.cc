// The kernels around a grouped product, against the CPU backend.
#include "gemmd/kernels/routing.h"

#include <gmock/gmock.h>

#include "common/ops/routing.h"
#include "kernels/tests/huge_tensor.h"
#include "kernels/tests/kernel_test.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

using enum DataType;
using testing::ElementsAre;

class RoutingTest : public KernelTest {};

Layout Row(int64_t length, DataType type = kI64) { return Layout::RowMajor(type, 1, length); }

Tensor Flag(Mirror& mirror, int value) { return mirror.Input(Row(1), 0, value, value); }

Tensor Holding(Mirror& mirror, const Layout& layout, const std::vector<int64_t>& values) {
  const Tensor tensor = mirror.Input(layout);
  std::ranges::copy(values, Int64s(tensor));
  return tensor;
}

// Rows of `cols` elements with `pad` between them, or the same for columns.
Layout Padded(DataType type, int64_t rows, int64_t cols, int pad, bool column_major) {
  Layout layout = column_major ? Layout::ColumnMajor(type, rows + pad, cols)
                               : Layout::RowMajor(type, rows, cols + pad);
  layout.rows = rows;
  layout.cols = cols;
  return layout;
}

template <typename Op>
void Check(const Mirror& mirror, const Op& op) {
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
  server::cpu::Run(op);
  mirror.ExpectSame();
}

TEST_F(RoutingTest, GroupOffsets) {
  for (const int64_t groups : {1, 33, 4096, 9001}) {
    for (const DataType type : {kI8, kI32, kI64}) {
      // Sizes that fit, that add up to too much, and that are negative.
      for (const auto& [rows, least] :
           {std::pair(3 * groups, 0), std::pair(groups - 1, 1), std::pair(3 * groups, -1)}) {
        SCOPED_TRACE(testing::Message() << groups << " groups in " << rows << " rows");
        Mirror mirror;
        Check(mirror, ops::GroupOffsets<Tensor>{rows, mirror.Input(Row(groups, type), 0, least, 3),
                                                mirror.Output(Row(groups + 1)), Flag(mirror, 0)});
      }
    }
  }
}

TEST_F(RoutingTest, Route) {
  for (const int groups : {0, 1, 7, 300}) {
    for (const int64_t tokens : {1, 11, 2731}) {
      for (const bool wrong : {false, true}) {
        SCOPED_TRACE(testing::Message() << groups << " groups, " << tokens << " tokens");
        const int64_t picks = 3 * tokens;
        Mirror mirror;
        Mirror uncompared;
        const ops::Route<Tensor> op = {
            .picks_per_row = wrong ? 1 : 3,
            .ids = mirror.Input(Padded(kI16, tokens, 3, 1, wrong), 0, -1 - wrong, groups - !wrong),
            .offsets = mirror.Output(Row(groups + 1)),
            .sources = mirror.Output(Row(picks)),
            .places = mirror.Output(Layout::RowMajor(kI64, tokens, 3)),
            .workspace = uncompared(uncompared.Input(Row(ops::RouteWorkspace(picks, groups)))),
            .fault = Flag(mirror, 0)};
        uncompared.Upload();
        Check(mirror, op);
      }
    }
  }
}

TEST_F(RoutingTest, GatherRows) {
  for (const DataType type : {kF4E2M1, kU8, kBF16, kF32, kI64, kC128}) {
    for (const int64_t cols : {2, 128, 1030}) {
      for (int form = 0; form < 5; ++form) {
        SCOPED_TRACE(testing::Message() << NameOf(type) << ", " << cols << " wide, form " << form);
        const int pad = form == 1 ? 2 : 0;
        const bool turned = type != kF4E2M1;
        Mirror mirror;
        Check(mirror,
              ops::GatherRows<Tensor>{
                  mirror.Input(Padded(type, 19, cols, pad, turned && form == 2), pad, 1, 6),
                  mirror.Input(Row(37), 0, -1, 18), form > 2 ? Flag(mirror, form - 3) : Tensor{},
                  mirror.Output(Padded(type, 37, cols, pad, turned && form == 3)), form % 2});
      }
    }
  }
}

TEST_F(RoutingTest, Combine) {
  for (const DataType type : {kBF16, kF32, kF64, kI16, kI64, kC64, kC128}) {
    for (const int64_t cols : {1, 128, 2053}) {
      for (int form = 0; form < 5; ++form) {
        SCOPED_TRACE(testing::Message() << NameOf(type) << ", " << cols << " wide, form " << form);
        Mirror mirror;
        ops::Combine<Tensor> op = {
            .accumulator = ops::AccumulatorFor({type}),
            .output = mirror.Output(Padded(type, 13, cols, form % 2, form == 2))};
        if (form > 0) {
          op.terms = mirror.Input(Layout::RowMajor(op.accumulator, 39, cols));
          op.places = mirror.Input(Layout::RowMajor(kI64, 13, 3), 0, -1, 38);
          op.weights = mirror.Input(Padded(type, 13, 3, 1, form == 1));
        }
        if (form > 2) op.skip = Flag(mirror, form - 3);
        Check(mirror, op);
      }
    }
  }
}

TEST_F(RoutingTest, HugeGatherRows) {
  const HugeTensor input(Layout::RowMajor(kU8, 3, kHugeRow));
  const HugeTensor output(Layout::RowMajor(kU8, 3, kHugeRow));
  if (!input || !output) GTEST_SKIP() << "too little GPU memory";
  for (int row = 0; row < 3; ++row) input.Fill(row * kHugeRow, kHugeRow, row + 1);
  Mirror mirror;
  const Tensor indices = Holding(mirror, Row(3), {2, -1, 1});
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(ops::GatherRows<Tensor>{input, mirror(indices), {}, output}, nullptr));
  output.ExpectBytes([&](int64_t n) { return Int64s(indices)[n / kHugeRow] + 1; });
}

TEST_F(RoutingTest, HugeCombine) {
  const HugeTensor terms(Layout::RowMajor(kI32, 3, kHugeRow));
  const HugeTensor output(Layout::RowMajor(kU8, 3, kHugeRow));
  if (!terms || !output) GTEST_SKIP() << "too little GPU memory";
  for (int row = 0; row < 3; ++row) terms.Fill(4 * kHugeRow * row, 4 * kHugeRow, row + 1);
  Mirror mirror;
  const Layout picks = Layout::RowMajor(kI64, 3, 2);
  const ops::Combine<Tensor> op = {.accumulator = kI32,
                                   .terms = terms,
                                   .places = Holding(mirror, picks, {2, 0, -1, 1, 2, 2}),
                                   .weights = Holding(mirror, picks, {1, 2, 3, 4, 5, 6}),
                                   .output = output};
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
  output.ExpectBytes([](int64_t n) { return std::array{5, 8, 33}[n / kHugeRow]; });
}

// Every token picks group 1 and then group 0.
TEST_F(RoutingTest, HugeRoute) {
  constexpr int64_t kPicks = 2 * kHugeRow;
  const HugeTensor sources(Row(kPicks));
  const HugeTensor places(Layout::RowMajor(kI64, kHugeRow, 2));
  const HugeTensor workspace(Row(ops::RouteWorkspace(kPicks, 2)));
  const HugeTensor offsets(Row(3));
  if (!sources || !places || !workspace || !offsets) GTEST_SKIP() << "too little GPU memory";
  Mirror mirror;
  Tensor ids = mirror(Holding(mirror, Row(2), {1, 0}));
  ids.rows = kHugeRow;
  ids.row_stride = 0;
  mirror.Upload();
  GEMMD_EXPECT_CUDA(
      Launch(ops::Route<Tensor>{2, ids, offsets, sources, places, workspace}, nullptr));
  EXPECT_THAT(offsets.Read<int64_t>(0, 3), ElementsAre(0, kHugeRow, kPicks));
  const auto byte = [](int64_t value, int64_t n) { return value >> n % 8 * 8 & 0xFF; };
  sources.ExpectBytes([&](int64_t n) { return byte(n / 8 % kHugeRow, n); });
  places.ExpectBytes([&](int64_t n) { return byte(n / 16 + (n / 8 % 2 == 0 ? kHugeRow : 0), n); });
}

}  // namespace
}  // namespace gemmd::kernels
