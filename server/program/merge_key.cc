#include "server/program/merge_key.h"

#include <algorithm>

#include <absl/hash/hash.h>

#include "server/base/key_writer.h"

namespace gemmd::server {
namespace {

// Products up to this size gain more from sharing a launch than from a kernel of their own.
constexpr double kSmallWork = 1 << 24;
constexpr int64_t kSmallDepth = 1024;
// A long list is a batch already.
constexpr size_t kLongestJoinedList = 4096;

// Appends everything about an op but its views, and which of those are present. Returns how it
// stacks: not at all, unless it says so.
Stacking AppendSettings(std::string& key, const Op& op) {
  return std::visit(
      [&](const auto& kind) {
        if constexpr (requires { kind.stacking(); }) {
          if (kind.stacking() == Stacking::kNone) return Stacking::kNone;
          AppendToKey(key, op.index(), kind.settings());
          ForEachPart(op, [&](const auto& part) {
            part.Map([&](const View& view, Access) {
              AppendToKey(key, static_cast<bool>(view));
              return 0;
            });
          });
          return kind.stacking();
        } else {
          return Stacking::kNone;
        }
      },
      op);
}

// Whether `view` can grow by rows, in step with a program that has `rows` of them.
bool RowsCanStack(const View& view, const Slot& slot, int64_t rows) {
  if (view.rows != rows) return false;
  // A resident row, such as a bias, that all rows share.
  if (slot.resident()) return rows == 1 || view.row_stride == 0;
  // Otherwise each row lies in a stretch of its own, and the slot is just those stretches.
  const int64_t pitch = slot.bytes / rows;
  return pitch * 8 % BitsOf(view.type) == 0 &&
         (rows == 1 || view.row_stride == ElementsIn(pitch, view.type)) &&
         view.offset + Slice(view, {0, 1}, {0, view.cols}).SpanBytes() <= pitch;
}

MergeKey StackKey(const Dataflow& flow, bool by_rows) {
  auto has_resident_weights = [&](const Step& step) {
    const auto* gemm = std::get_if<Gemm>(&step.op);
    const View* b = gemm != nullptr ? &gemm->products[0].b.elements : nullptr;
    return b != nullptr && *b && flow.slots[b->slot].resident();
  };
  if (by_rows && std::ranges::none_of(flow.steps, has_resident_weights)) return {};
  const int64_t rows = StackedRows(flow);
  if (rows == 0) return {};

  std::string key;
  for (const Step& step : flow.steps) {
    const Stacking stacking = AppendSettings(key, step.op);
    bool stacks = by_rows ? stacking == Stacking::kRows : stacking != Stacking::kNone;
    if (!stacks) return {};
    ForEachView(step.op, [&](const View& view, Access access) {
      const Slot& slot = flow.slots[view.slot];
      stacks &= view.batch == 1 && !view.empty() && !(slot.resident() && ops::Writes(access));
      if (!stacks) return;
      AppendToKey(key, view.slot, view.offset, view.type, view.cols, view.col_stride);
      if (by_rows && access != Access::kReadWhole) {
        stacks = RowsCanStack(view, slot, rows);
      } else {
        stacks = !by_rows || slot.resident();
        AppendToKey(key, view.rows, view.row_stride);
      }
    });
    if (!stacks) return {};
  }
  for (const Slot& slot : flow.slots) {
    const int64_t units = by_rows && !slot.resident() ? rows : 1;
    if (slot.bytes % units != 0) return {};
    AppendToKey(key, slot.bytes / units, slot.buffer, slot.on_host, slot.uploaded(),
                slot.returned(), slot.zeroed);
  }
  return MergeKey(std::move(key));
}

MergeKey ListKey(const Dataflow& flow) {
  if (flow.steps.size() != 1) return {};
  const Op& op = flow.steps[0].op;
  std::string key;
  AppendToKey(key, op.index());
  if (const auto* list = std::get_if<MoveScales>(&op)) {
    if (list->arrays.size() > kLongestJoinedList) return {};
    AppendToKey(key, list->settings());
    return MergeKey(std::move(key));
  }

  const auto* gemm = std::get_if<Gemm>(&op);
  if (!gemm || gemm->arithmetic.alpha.matrix || gemm->arithmetic.beta.matrix ||
      gemm->products.size() > kLongestJoinedList) {
    return {};
  }
  const Product& first = gemm->products[0];
  AppendToKey(key, gemm->arithmetic.settings(), first.a.elements.type, first.b.elements.type,
              first.results.d.type);
  const bool small = std::ranges::all_of(gemm->products, [](const Product& product) {
    return product.work() * product.batch() <= kSmallWork && product.k() <= kSmallDepth;
  });
  if (!small) {
    if (gemm->products.size() > 1) return {};
    AppendToKey(key, first.batch(), first.m(), first.n(), first.k());
  }
  return MergeKey(std::move(key));
}

}  // namespace

MergeKey::MergeKey(std::string bytes) : bytes_(std::move(bytes)), hash_(absl::HashOf(bytes_)) {}

MergeKey KeyFor(Merging merging, const Dataflow& flow) {
  if (flow.steps.empty()) return {};
  return merging == Merging::kJoinLists ? ListKey(flow)
                                        : StackKey(flow, merging == Merging::kStackRows);
}

int64_t StackedRows(const Dataflow& flow) {
  int64_t rows = 0;
  ForEachView(flow.steps.front().op, [&](const View& view, Access access) {
    if (rows == 0 && ops::Writes(access)) rows = view.rows;
  });
  return rows;
}

}  // namespace gemmd::server
