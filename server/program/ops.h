// The ops that a step can be. gemmd/ops/op.h says how an op is described.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include <absl/functional/function_ref.h>

#include "gemmd/group_ops.h"
#include "gemmd/layout_ops.h"
#include "gemmd/ops.h"
#include "gemmd/routing_ops.h"
#include "gemmd/scale_ops.h"
#include "server/program/view.h"

namespace gemmd::server {

using ops::Access;
using ops::Stacking;

// What an op that multiplies matrices returns from `work()`.
struct GemmWork {
  DataType a;
  DataType b;
  DataType accumulator;
  double flops;  // Real floating-point or integer operations.
};

// The three ops below hold a list. In place of Map they have ForEachPart, which calls `f` for each
// of their parts that has one.

using Product = ops::Product<View>;

// Products that share their arithmetic and the types of A, B and D. None has an empty result. With
// k = 0, `a` and `b` are absent.
struct Gemm {
  ops::Arithmetic<View> arithmetic;
  std::vector<Product> products;

  std::string_view name() const { return "general_gemm"; }
  // As if the sides of each result were rounded up to multiples of `tile`.
  GemmWork work(int64_t tile) const;
  Stacking stacking() const {
    return products.size() == 1 && products[0].k() > 0 ? ops::StackingOfInput(products[0].a)
                                                       : Stacking::kNone;
  }
  auto settings() const { return std::tuple(arithmetic.settings(), products[0].settings()); }
  static void ForEachPart(auto& self, auto&& f) {
    f(self.arithmetic);
    for (auto& product : self.products) f(product);
  }
};

// There is at least one group, and none of m, n and k is 0. The groups' matrices agree in shape,
// type, recipe and orientation, in being swizzled and in having a multiplier; not in strides.
struct GroupedGemm {
  ops::GroupedRows<View> rows;
  std::vector<ops::Experts<View>> experts;
  std::vector<int64_t> known_offsets;  // What `rows.offsets` holds, if every call has the same.

  std::string_view name() const { return "general_gemm"; }
  GemmWork work(int64_t tile) const;
  static void ForEachPart(auto& self, auto&& f) {
    f(self.rows);
    for (auto& some : self.experts) f(some);
  }
};

struct MoveScales {
  ops::ScaleMove move = ops::ScaleMove::kSwizzle;
  std::vector<ops::ScaleArray<View>> arrays;

  std::string_view name() const { return "swizzle"; }
  // A count of inexact scales would run over all members of a batch.
  Stacking stacking() const {
    return arrays.size() == 1 && !arrays[0].inexact ? Stacking::kBatch : Stacking::kNone;
  }
  auto settings() const { return std::tuple(move); }
  static void ForEachPart(auto& self, auto&& f) {
    for (auto& array : self.arrays) f(array);
  }
};

using Op =
    std::variant<Gemm, MoveScales, ops::ScaleGroup<View>, ops::Convert<View>, ops::Epilogue<View>,
                 ops::Elementwise<View>, ops::AddRmsNorm<View>, ops::TopK<View>, ops::Amax<View>,
                 ops::Quantize<View>, GroupedGemm, ops::GroupOffsets<View>, ops::Route<View>,
                 ops::GatherRows<View>, ops::Combine<View>, ops::Rearrange<View>, ops::Reduce<View>,
                 ops::RunningSum<View>, ops::Normalize<View>, ops::CheckIndices<View>,
                 ops::Gather<View>, ops::Scatter<View>, ops::Search<View>>;

// Lets `std::visit` choose among lambdas.
template <typename... Fs>
struct Overloaded : Fs... {
  using Fs::operator()...;
};

// Calls `f(part)` for each part of `op` that has a Map: the op itself, or the items of a list.
template <typename AnOp, typename F>
void ForEachPart(AnOp& op, F&& f) {
  std::visit(
      [&]<typename Kind>(Kind& kind) {
        if constexpr (requires { Kind::ForEachPart(kind, f); }) {
          Kind::ForEachPart(kind, f);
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

std::string_view NameOf(const Op& op);
// How many parts it has.
int64_t PartsOf(const Op& op);
// How many elements of any one of its matrices it touches at most.
int64_t MostVisited(const Op& op);
// Nothing if it multiplies no matrices.
std::optional<GemmWork> GemmWorkOf(const Op& op, int64_t tile = 1);

}  // namespace gemmd::server
