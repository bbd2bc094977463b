#include "common/ops/indexing.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {

void Run(const ops::CheckIndices<Tensor>& op) {
  ForEachIndex(op.checked, [&](int64_t b, int64_t i, int64_t j) { CheckIndex(op, b, i, j); });
}

void Run(const ops::Gather<Tensor>& op) {
  if (IsSet(op.skip)) return;
  if (op.input.quantized()) {
    ForEachIndex(op.output, [&](int64_t b, int64_t i, int64_t j) { GatherValue(op, b, i, j); });
    return;
  }
  WithRawType(op.output.type, [&]<typename Raw>() {
    ForEachIndex(op.output, [&](int64_t b, int64_t i, int64_t j) {
      const Raw* word = GatheredWord<Raw>(op, b, WordAt<int64_t>(op.indices, b, i, j), j);
      WordAt<Raw>(op.output, b, i, j) = word != nullptr ? *word : Raw{};
    });
  });
}

void Run(const ops::Scatter<Tensor>& op) {
  if (IsSet(op.skip)) return;
  WithRawType(op.output.type, [&]<typename Raw>() {
    ForEachIndex(op.updates, [&](int64_t b, int64_t i, int64_t j) {
      WordAt<Raw>(op.output, b, WordAt<int64_t>(op.indices, b, i, j), j) =
          WordAt<Raw>(op.updates, b, i, j);
    });
  });
}

}  // namespace gemmd::server::cpu
