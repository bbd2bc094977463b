// A program: what every request becomes once it is validated.
//
// Every view of a program lies within its slot, and no op writes bytes that it also reads or writes
// elsewhere, except in place where ops.h allows it. Everything below the RPC layer relies on that.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "gemmd/group_ops.h"
#include "gemmd/layout_ops.h"
#include "gemmd/ops.h"
#include "gemmd/routing_ops.h"
#include "gemmd/scale_ops.h"
#include "server/base/memory.h"
#include "server/program/view.h"

namespace gemmd::server {

using ops::Access;

// A range of bytes: in resident memory, or else private to one run of the program.
struct Slot {
  int64_t bytes = 0;
  std::shared_ptr<Memory> memory;
  int64_t base = 0;     // Where the slot starts in `memory`.
  bool frozen = false;  // No other program can write `memory`, so this one needs no ordering on it.
  bool upload = false;  // `contents` is copied in before the first op.
  bool reply = false;   // `contents` is copied out after the last op.
  bool zeroed = false;  // A private slot that must start as zeros.
  absl::Cord contents;

  bool temporary() const { return !memory && !upload && !reply; }
};

using Product = ops::Product<View>;

// Products that share their arithmetic and the types of A, B and D. None has an empty result. With
// k = 0, `a` and `b` are absent.
struct Gemm {
  ops::Arithmetic<View> arithmetic;
  std::vector<Product> products;
};

// There is at least one group, and none of m, n and k is 0. The groups' matrices agree in shape,
// type, recipe and orientation, in being swizzled and in having a multiplier; not in strides.
struct GroupedGemm {
  ops::GroupedRows<View> rows;
  std::vector<ops::Experts<View>> experts;
};

struct MoveScales {
  ops::ScaleMove move = ops::ScaleMove::kSwizzle;
  std::vector<ops::ScaleArray<View>> arrays;
};

using Op =
    std::variant<Gemm, MoveScales, ops::ScaleGroup<View>, ops::Convert<View>, ops::Epilogue<View>,
                 ops::Elementwise<View>, ops::AddRmsNorm<View>, ops::TopK<View>, ops::Amax<View>,
                 ops::Quantize<View>, GroupedGemm, ops::GroupOffsets<View>, ops::Route<View>,
                 ops::GatherRows<View>, ops::Combine<View>, ops::Rearrange<View>>;

struct Step {
  Op op;
  int origin = 0;  // Which of the request's ops it serves.
};

// A reply slot that an op sets to something other than zero if it finds its sizes wrong.
struct DeviceCheck {
  int slot;
  std::string message;
};

struct Program {
  std::vector<Slot> slots;
  std::vector<Step> steps;
  std::vector<DeviceCheck> checks;
  // Its bits must not depend on other work: it is never merged, and no timing chooses its kernels.
  bool reproducible = false;

  // Adds a slot, and returns a view of it from its first byte.
  View Add(const Layout& layout, Slot slot) {
    slots.push_back(std::move(slot));
    return {layout, static_cast<int>(slots.size()) - 1};
  }
  View AddTemporary(const Layout& layout) { return Add(layout, {.bytes = layout.SpanBytes()}); }
};

// The error of the first device check that failed, in a program that has run.
absl::Status CheckResults(const Program& program);

// Lets `std::visit` choose among lambdas.
template <typename... Fs>
struct Overloaded : Fs... {
  using Fs::operator()...;
};

// Calls `f(part)` for each part of `op` that has a Map: the op itself, or the items of a list.
template <typename AnOp, typename F>
void ForEachPart(AnOp& op, F&& f) {
  std::visit(
      [&](auto& kind) {
        if constexpr (requires { kind.products; }) {
          f(kind.arithmetic);
          for (auto& product : kind.products) f(product);
        } else if constexpr (requires { kind.experts; }) {
          f(kind.rows);
          for (auto& experts : kind.experts) f(experts);
        } else if constexpr (requires { kind.arrays; }) {
          for (auto& array : kind.arrays) f(array);
        } else {
          f(kind);
        }
      },
      op);
}

// Calls `f(view, access)` for each view of `op` that is present.
void ForEachView(const Op& op, absl::FunctionRef<void(const View&, Access)> f);
// Replaces each view of `op` that is present by `f(view, access)`.
void MapViews(Op& op, absl::FunctionRef<View(const View&, Access)> f);

}  // namespace gemmd::server
