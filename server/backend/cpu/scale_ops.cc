#include <algorithm>
#include <cmath>
#include <vector>

#include "common/ops/scale_math.h"
#include "server/backend/cpu/cpu_ops.h"
#include "server/backend/cpu/loops.h"

namespace gemmd::server::cpu {
namespace {

using ops::ScaleMove;

uint8_t& TiledAt(const Tensor& tiled, int64_t b, int64_t line, int64_t block) {
  return static_cast<uint8_t*>(
      tiled.data)[b * tiled.batch_stride + SwizzledIndex(line, block, tiled.cols)];
}

uint8_t& ByteAt(const Tensor& tensor, int64_t b, int64_t i, int64_t j) {
  return static_cast<uint8_t*>(tensor.data)[tensor.Index(b, i, j)];
}

// The elements under one scale along one axis.
std::pair<int64_t, int64_t> Under(int64_t index, int shift, int64_t extent) {
  if (shift == kWholeAxis) return {0, extent};
  return {index << shift, std::min((index + 1) << shift, extent)};
}

// Calls `f(i, j)` for each element of a lines x depth matrix that has scale (line, block).
template <typename F>
void ForEachUnder(const Layout& data, Recipe recipe, int64_t line, int64_t block, F&& f) {
  const auto [first_i, end_i] = Under(line, LineShift(recipe), data.rows);
  const auto [first_j, end_j] = Under(block, DepthShift(recipe), data.cols);
  for (int64_t i = first_i; i < end_i && first_j < end_j; ++i) {
    for (int64_t j = first_j; j < end_j; ++j) f(i, j);
  }
}

float AmaxUnder(const Tensor& data, Recipe recipe, int64_t b, int64_t line, int64_t block) {
  float amax = 0;
  ForEachUnder(data, recipe, line, block, [&](int64_t i, int64_t j) {
    const float magnitude = std::fabs(Load<float>(data, b, i, j));
    if (magnitude > amax) amax = magnitude;
  });
  return amax;
}

// Reads each member's dimensions once, and finds its place. False if the members do not fit.
bool LocateMembers(const ops::ScaleGroup<Tensor>& group,
                   std::vector<ops::ScaleArray<Tensor>>& members) {
  int64_t rows_left = group.rows;
  int64_t cols_left = group.cols;
  auto dimension = [](const Tensor& varying, int64_t member, int64_t& left) -> int64_t {
    if (!varying) return left;
    const auto value = static_cast<int64_t>(Load<uint64_t>(varying, 0, 0, member));
    if (value < 0 || value > left) return -1;
    left -= value;
    return value;
  };
  int64_t read = 0;
  int64_t written = 0;
  for (int64_t member = 0; member < group.count; ++member) {
    const int64_t rows = dimension(group.member_rows, member, rows_left);
    const int64_t cols = dimension(group.member_cols, member, cols_left);
    if (rows < 0 || cols < 0) return false;
    const auto layouts = ops::GroupMember(group.move, group.recipe, group.columnwise, rows, cols);
    members.push_back({{layouts.input, static_cast<std::byte*>(group.input.data) + read},
                       {layouts.output, static_cast<std::byte*>(group.output.data) + written},
                       group.inexact,
                       layouts.counted_lines});
    read += BytesOf(layouts.input.type, layouts.input.batch_stride);
    written += layouts.output.batch_stride;
    if (read > group.input.SpanBytes() || written > group.output.SpanBytes()) return false;
  }
  return true;
}

}  // namespace

void Run(const ops::Amax<Tensor>& op) {
  ForEachIndex(op.output, [&](int64_t b, int64_t line, int64_t block) {
    FloatAt(op.output, b, line, block) = AmaxUnder(op.input, op.recipe, b, line, block);
  });
}

void Run(ops::Quantize<Tensor> op) {
  if (op.output.columnwise) {
    op.input = Transposed(op.input);
    op.output = Transposed(op.output);
  }
  const ScaledTensor& output = op.output;
  const Recipe recipe = output.recipe;
  const ScaleShape real = ScaleShapeOf(recipe, op.input.rows, op.input.cols);
  ForEachIndex(output.scales, [&](int64_t b, int64_t line, int64_t block) {
    if (line >= real.lines || block >= real.blocks) return StoreScale(output, b, line, block, 0);
    const bool needed = !HasWideBlocks(recipe) || FindsWideAmax(op);
    const float amax = needed ? AmaxUnder(op.input, recipe, b, line, block) : 0;
    const BlockScale scale = ChooseScale(op, {op, b}, b, line, block, amax);
    StoreScale(output, b, line, block, scale.stored);
    ForEachUnder(op.input, recipe, line, block, [&](int64_t i, int64_t j) {
      const float value = Load<float>(op.input, b, i, j) * scale.factor;
      Store<float, kQuantizedTypes>(
          output.elements, b, i, j,
          output.elements.type == DataType::kI8 ? NearestInt8(value) : value);
    });
  });
  for (int64_t b = 0; output.multiplier && b < output.multiplier.batch; ++b) {
    FloatAt(output.multiplier, b) = ChooseMultiplier(op, b);
  }
}

void Move(ScaleMove move, const ops::ScaleArray<Tensor>& array) {
  const Tensor& input = array.input;
  ForEachIndex(array.output, [&](int64_t b, int64_t line, int64_t block) {
    if (move == ScaleMove::kUnswizzle) {
      ByteAt(array.output, b, line, block) = TiledAt(input, b, line, block);
      return;
    }
    const int64_t i = move == ScaleMove::kBlock2dToMxfp8 ? line / kTileLines : line;
    const int64_t j = move == ScaleMove::kSwizzle ? block : block / kTileBlocks;
    uint8_t& scale = TiledAt(array.output, b, line, block) = 0;
    if (i >= input.rows || j >= input.cols) return;
    scale = move == ScaleMove::kSwizzle
                ? ByteAt(input, b, i, j)
                : static_cast<uint8_t>(LoadRaw<32>(input.data, input.Index(b, i, j)) >> 23);
  });
  if (!array.inexact) return;
  ForEachIndex(input, [&](int64_t b, int64_t i, int64_t j) {
    *static_cast<int64_t*>(array.inexact.data) +=
        i < array.counted_lines && IsInexactAsE8M0(LoadRaw<32>(input.data, input.Index(b, i, j)));
  });
}

void Run(const ops::ScaleGroup<Tensor>& group) {
  std::vector<ops::ScaleArray<Tensor>> members;
  const bool fits = LocateMembers(group, members);
  *static_cast<int32_t*>(group.fault.data) = !fits;
  if (!fits) return;
  for (const auto& member : members) Move(group.move, member);
}

}  // namespace gemmd::server::cpu
