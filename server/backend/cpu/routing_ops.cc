#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "common/ops/routing.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {

void Run(const ops::GroupOffsets<Tensor>& op) {
  int64_t* offsets = Int64s(op.offsets);
  offsets[0] = 0;
  for (int64_t group = 0; group < op.sizes.cols; ++group) {
    offsets[group + 1] = offsets[group] + CappedSize(op, group);
    if (offsets[group + 1] <= op.rows) continue;
    std::fill_n(offsets, op.offsets.cols, 0);
    *Int64s(op.fault) = 1;
    return;
  }
}

void Run(const ops::Route<Tensor>& op) {
  std::vector<int64_t> groups(op.picks());
  std::vector<int64_t> next(op.groups() + 1);
  for (int64_t pick = 0; pick < op.picks(); ++pick) ++next[groups[pick] = SortingGroup(op, pick)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});
  std::ranges::copy(next, Int64s(op.offsets));
  for (int64_t pick = 0; pick < op.picks(); ++pick)
    PlacePick(op, pick, groups[pick], next[groups[pick]]++);
}

void Run(ops::GatherRows<Tensor> op) {
  if (IsSet(op.skip)) return;
  if (op.input.type == DataType::kF4E2M1) {
    op.input = AsBytes(op.input);
    op.output = AsBytes(op.output);
  }
  WithRawType(op.input.type, [&]<typename Raw>() {
    ForEachIndex(op.output, [&](int64_t, int64_t i, int64_t j) { GatherElement<Raw>(op, i, j); });
  });
}

void Run(const ops::Combine<Tensor>& op) {
  if (IsSet(op.skip)) return;
  WithAccumulator(op.accumulator, [&]<typename Acc>() {
    ForEachIndex(op.output, [&](int64_t, int64_t i, int64_t j) {
      Acc sum{};
      ForEachTerm<Acc>(op, i, [&](int64_t row, Acc weight) {
        sum = sum + weight * Load<Acc>(op.terms, 0, row, j);
      });
      Store(op.output, 0, i, j, sum);
    });
  });
}

}  // namespace gemmd::server::cpu
