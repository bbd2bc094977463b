// The search kernels against the CPU backend. Scores are whole numbers, so many of them tie.
#include "gemmd/kernels/search.h"

#include <cmath>

#include "kernels/tests/huge_tensor.h"
#include "kernels/tests/products.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

using enum DataType;

// `shape` is queries x rows of the table x depth.
ops::Search<Tensor> SearchOf(Mirror& mirror, DataType type, Shape shape, int64_t k) {
  return {
      .queries = mirror.Input(PaddedLayout(type, shape.m, shape.k, false, -shape.k & 7), 0, -9, 9),
      .table = mirror.Input(PaddedLayout(type, shape.k, shape.n, true, -shape.k & 7), 0, -9, 9),
      .scores = mirror.Output(PaddedLayout(kF32, shape.m, k, k % 2, 1)),
      .indices = mirror.Output(Layout::RowMajor(kI64, shape.m, k))};
}

Tensor ForEachColumn(Mirror& mirror, DataType type, Shape shape, int least, int most) {
  Tensor row = mirror.Input(Layout::RowMajor(type, 1, shape.n), 1, least, most);
  row.rows = shape.m;
  row.row_stride = 0;
  return row;
}

Tensor ForEachQuery(Mirror& mirror, Shape shape, int least, int most) {
  return Transposed(ForEachColumn(mirror, kF32, {shape.n, shape.m}, least, most));
}

void CheckSearch(const Mirror& mirror, const ops::Search<Tensor>& op) {
  ASSERT_TRUE(SearchTakes(op.Map(mirror)));
  const Workspace workspace(SearchWorkspaceBytes(op));
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Search(op.Map(mirror), workspace.get(), nullptr));
  server::cpu::Run(op);
  mirror.ExpectClose(op.scores, 0);
}

TEST_F(HopperTest, SearchesWithEveryTermAndRaggedTiles) {
  int variant = 0;
  for (const Shape shape : {Shape{1, 1, 1}, Shape{9, 4097, 64}, Shape{70, 40001, 203},
                            Shape{130, 9000, 520}, Shape{1030, 5000, 8}}) {
    for (const int64_t k : {1, 50, 777, ops::kMaxTopK}) {
      SCOPED_TRACE(testing::Message() << shape.m << " queries, k " << k);
      Mirror mirror;
      auto op = SearchOf(mirror, ++variant % 3 ? kBF16 : kF16, shape, std::min(k, shape.n));
      op.alpha = variant % 5 ? 1 : -2;
      if (variant % 3 != 1) op.bias = ForEachColumn(mirror, kF32, shape, -99, 99);
      if (variant % 5 < 2) op.scale = ForEachColumn(mirror, kF32, shape, -1, 3);
      if (variant % 7 < 4) {
        op.mask = ForEachColumn(mirror, kU8, shape, 0, 2);
        // For some queries the hidden columns are the best.
        op.hidden = ForEachQuery(mirror, shape, -2000, 2000);
      }
      CheckSearch(mirror, op);
      if (HasFailure()) return;
    }
  }
}

TEST_F(HopperTest, SearchesTablesOfAnyOrder) {
  // So many queries make the lists shorter than the table.
  constexpr Shape kShape = {1024, 140'000, 8};
  const auto rising = [](int64_t j) { return 1000.0 * j / 16; };
  const auto late = [](int64_t j) { return j % 9973 == 0 ? -INFINITY : j < 139'990 ? NAN : 5.0; };
  const auto endless = [](int64_t j) { return j % 3 == 0 ? INFINITY : 0.0; };
  // The first of many equal scores lie in tiles that are taken after others.
  const auto plateau = [](int64_t j) { return j < 50'000 ? 0.0 : 0x1p40; };
  const auto scarce = [](int64_t j) { return j < 7000 || j % 101 != 0 ? NAN : -HUGE_VAL; };
  for (double (*bias)(int64_t) : {+rising, +late, +endless, +plateau, +scarce}) {
    Mirror mirror;
    auto op = SearchOf(mirror, kBF16, kShape, 100);
    op.bias = ForEachColumn(mirror, kF32, kShape, 0, 0);
    for (int64_t j = 0; j < kShape.n; ++j) Store(op.bias, 0, 0, j, bias(j));
    const Workspace workspace(SearchWorkspaceBytes(op));
    // The queries repeat, so the CPU need only answer the first few.
    constexpr int64_t kDistinct = 8;
    const auto repeat = [](const Tensor& rows) {
      const int64_t bytes = BytesOf(rows.type, rows.row_stride * kDistinct);
      auto* data = static_cast<std::byte*>(rows.data);
      for (int64_t n = bytes; n < rows.SpanBytes(); ++n) data[n] = data[n - bytes];
    };
    repeat(op.queries);
    mirror.Upload();
    GEMMD_EXPECT_CUDA(Search(op.Map(mirror), workspace.get(), nullptr));
    auto first = op;
    first.queries.rows = first.bias.rows = first.scores.rows = first.indices.rows = kDistinct;
    server::cpu::Run(first);
    repeat(op.scores);
    repeat(op.indices);
    mirror.ExpectClose(op.scores, 0);
  }
}

TEST_F(HopperTest, SearchesTablesOfEveryNumberOfTiles) {
  for (int64_t rows = 1536; rows < 12'000; rows += 128) {
    SCOPED_TRACE(rows);
    const Shape shape = {2, rows, 8};
    Mirror mirror;
    auto op = SearchOf(mirror, kF16, shape, 1500);
    // Hidden columns tie for the last places.
    op.mask = ForEachColumn(mirror, kU8, shape, 0, 1);
    op.hidden = ForEachQuery(mirror, shape, 30, 90);
    CheckSearch(mirror, op);
    if (HasFailure()) return;
  }
}

TEST_F(HopperTest, SearchesAHugeTable) {
  constexpr int64_t kBefore = int64_t{1} << 26;
  constexpr Shape kEnd = {3, 100, 32};
  Mirror mirror;
  const auto end = SearchOf(mirror, kBF16, kEnd, 10);
  mirror.Upload();
  const HugeTensor table(Layout::ColumnMajor(kBF16, kEnd.k, kBefore + kEnd.n));
  if (!table) GTEST_SKIP() << "no room";
  const int64_t zeros = table.SpanBytes() - end.table.SpanBytes();
  table.Fill(0, zeros, 0);
  GEMMD_EXPECT_CUDA(cudaMemcpy(static_cast<std::byte*>(table.data) + zeros, end.table.data,
                               end.table.SpanBytes(), cudaMemcpyHostToDevice));
  auto op = end.Map(mirror);
  op.table = table;
  const Workspace workspace(SearchWorkspaceBytes(op));
  GEMMD_EXPECT_CUDA(Search(op, workspace.get(), nullptr));
  server::cpu::Run(end);
  auto* indices = static_cast<int64_t*>(end.indices.data);
  for (int64_t n = 0; n < end.indices.elements(); ++n) indices[n] += kBefore;
  mirror.ExpectSame();
}

}  // namespace
}  // namespace gemmd::kernels
