#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "common/ops/functions.h"
#include "common/ops/selection.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {
namespace {

template <typename Acc>
void SelectTop(const ops::TopK<Tensor>& op) {
  const int64_t k = op.k();
  const int64_t length = op.input.cols / op.segments;
  std::vector<std::pair<uint64_t, int64_t>> order;  // Best first, once sorted.
  const Layout segments = {.batch = op.input.batch, .rows = op.input.rows, .cols = op.segments};
  ForEachIndex(segments, [&](int64_t b, int64_t i, int64_t segment) {
    const int64_t end = segment == op.segments - 1 ? op.input.cols : (segment + 1) * length;
    order.clear();
    for (int64_t j = segment * length; j < end; ++j) {
      order.emplace_back(~SortKey(ScoreOf<Acc>(op, b, i, j)), j);
    }
    std::ranges::partial_sort(order, order.begin() + k);
    for (int64_t rank = 0; rank < k; ++rank) {
      const int64_t j = order[rank].second;
      const uint64_t index = op.labels ? Load<uint64_t>(op.labels, b, i, j) : j;
      Store(op.scores, b, i, segment * k + rank, ScoreOf<Acc>(op, b, i, j));
      Store<uint64_t>(op.indices, b, i, segment * k + rank, op.first_index + index);
    }
  });
}

}  // namespace

void Run(ops::Convert<Tensor> op) {
  WithAccumulator(PrepareConvert(op), [&]<typename Acc>() {
    ForEachIndex(op.output, [&](int64_t b, int64_t i, int64_t j) {
      const bool inside = i < op.input.elements.rows && j < op.input.elements.cols;
      const Acc value = inside ? LoadValue<Acc>(op.input, b, i, j) : Acc{};
      Store(op.output, b, i, j, op.conjugate ? Conjugate(value) : value);
    });
  });
}

void Run(const ops::Elementwise<Tensor>& op) {
  WithAccumulator(op.accumulator, [&]<typename Acc>() {
    ForEachIndex(op.output, [&](int64_t b, int64_t i, int64_t j) {
      const Acc y = op.y ? Load<Acc>(op.y, b, i, j) : Acc{};
      const bool condition =
          op.condition && LoadRaw<8>(op.condition.data, op.condition.Index(b, i, j)) != 0;
      Store(op.output, b, i, j, Apply(op.function, Load<Acc>(op.x, b, i, j), y, condition));
    });
  });
}

void Run(const ops::AddRmsNorm<Tensor>& op) {
  std::vector<float> sums(op.x.cols);
  ForEachIndex({.batch = op.x.batch, .rows = op.x.rows, .cols = 1}, [&](int64_t b, int64_t i,
                                                                        int64_t) {
    double squares = 0;
    for (int64_t j = 0; j < op.x.cols; ++j) {
      sums[j] = Load<float>(op.x, b, i, j);
      if (op.residual) sums[j] = RoundedTo(op.x.type, sums[j] + Load<float>(op.residual, b, i, j));
      squares += sums[j] * sums[j];
    }
    const float inverse_rms = 1 / std::sqrt(static_cast<float>(squares / op.x.cols) + op.epsilon);
    for (int64_t j = 0; j < op.x.cols; ++j) {
      if (op.sum) Store(op.sum, b, i, j, sums[j]);
      Store(op.output, b, i, j,
            sums[j] * inverse_rms * (op.weight ? Load<float>(op.weight, b, i, j) : 1));
    }
  });
}

void Run(const ops::TopK<Tensor>& op) {
  WithScoreType(op.input.type, [&]<typename Acc>() { SelectTop<Acc>(op); });
}

void Run(const ops::Search<Tensor>& op) {
  std::vector<float> all(op.queries.rows * op.table.cols);
  const Tensor scores = {Layout::RowMajor(DataType::kF32, op.queries.rows, op.table.cols),
                         all.data()};
  Multiply({.alpha = {op.alpha}}, {{op.queries}, {op.table}, {.bias = op.bias, .d = scores}});
  Run(ops::TopK<Tensor>{.input = scores,
                        .scores = op.scores,
                        .indices = op.indices,
                        .scale = op.scale,
                        .mask = op.mask,
                        .hidden = op.hidden});
}

void Run(const ops::Rearrange<Tensor>& op) {
  WithRawType(op.matrix.type, [&]<typename Raw>() {
    ForEachIndex(op.Walked(), [&](int64_t b, int64_t i, int64_t j) { op.Move<Raw>(b, i, j); });
  });
}

}  // namespace gemmd::server::cpu
