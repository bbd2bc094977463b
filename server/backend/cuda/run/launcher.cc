#include "server/backend/cuda/run/launcher.h"

#include <algorithm>
#include <bit>

#include "gemmd/kernels/few_rows_gemm.h"
#include "gemmd/kernels/general_gemm.h"
#include "gemmd/kernels/grouped_gemm.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/mixed_gemm.h"
#include "gemmd/kernels/rearrange.h"
#include "gemmd/kernels/routing.h"
#include "gemmd/kernels/split_gemm.h"
#include "gemmd/kernels/swizzle.h"

namespace gemmd::server {
namespace {

using Kernel = Launch::Kernel;

std::string_view FamilyOf(const ops::ScaleGroup<View>&) { return "swizzle"; }
std::string_view FamilyOf(const ops::Convert<View>& op) {
  return op.input.quantized() ? "dequantize" : "convert";
}
std::string_view FamilyOf(const ops::Epilogue<View>&) { return "epilogue"; }
std::string_view FamilyOf(const ops::Elementwise<View>&) { return "elementwise"; }
std::string_view FamilyOf(const ops::AddRmsNorm<View>&) { return "add_rms_norm"; }
std::string_view FamilyOf(const ops::TopK<View>&) { return "top_k"; }
std::string_view FamilyOf(const ops::Amax<View>&) { return "amax"; }
std::string_view FamilyOf(const ops::Quantize<View>&) { return "quantize"; }
std::string_view FamilyOf(const ops::GroupOffsets<View>&) { return "route"; }
std::string_view FamilyOf(const ops::Route<View>&) { return "route"; }
std::string_view FamilyOf(const ops::GatherRows<View>&) { return "gather"; }
std::string_view FamilyOf(const ops::Combine<View>&) { return "combine"; }
std::string_view FamilyOf(const ops::Rearrange<View>&) { return "rearrange"; }

absl::StatusOr<std::string_view> Launched(cudaError_t result, std::string_view family) {
  ABSL_RETURN_IF_ERROR(CudaStatus(result, family));
  return family;
}

template <typename Item>
auto Bind(const std::vector<Item>& items, const Arena& arena) {
  std::vector<decltype(items[0].Map(arena))> bound;
  bound.reserve(items.size());
  for (const Item& item : items) bound.push_back(item.Map(arena));
  return bound;
}

}  // namespace

int64_t Launcher::WorkspaceBytes(const Program& program, std::span<const Launch> launches) {
  size_t entries = 0;
  for (const Step& step : program.steps) {
    if (const auto* gemm = std::get_if<Gemm>(&step.op))
      entries = std::max(entries, gemm->products.size());
    if (const auto* list = std::get_if<MoveScales>(&step.op))
      entries = std::max(entries, list->arrays.size());
    if (const auto* grouped = std::get_if<GroupedGemm>(&step.op))
      entries = std::max(entries, grouped->experts.size());
  }
  auto bytes = static_cast<int64_t>(entries * kernels::WorkList::kMostBytesPerEntry);
  for (const Launch& launch : launches) bytes = std::max(bytes, launch.workspace_bytes);
  return bytes;
}

absl::StatusOr<std::string_view> Launcher::Enqueue(const Op& op, const Launch& launch) {
  if (launch.kernel == Kernel::kCopy)
    return EnqueueCopy(std::get<ops::Convert<View>>(op), launch.order);
  return std::visit(
      Overloaded{[&](const Gemm& gemm) { return EnqueueGemm(gemm, launch); },
                 [&](const MoveScales& list) { return EnqueueMoves(list); },
                 [&](const GroupedGemm& gemm) { return EnqueueGrouped(gemm, launch); },
                 [&](const auto& other) {
                   return Launched(kernels::Launch(other.Map(arena_), stream_), FamilyOf(other));
                 }},
      op);
}

absl::StatusOr<std::string_view> Launcher::EnqueueCopy(const ops::Convert<View>& op,
                                                       Launch::Order order) {
  const bool aside = order == Launch::Order::kAside;
  if (order != Launch::Order::kInTurn) {
    ABSL_RETURN_IF_ERROR(aside ? side_.Fork() : side_.Join());
  }
  const auto copy = op.Map(arena_);
  return Launched(cudaMemcpyAsync(copy.output.data, copy.input.elements.data, copy.output.cols,
                                  cudaMemcpyDefault, aside ? side_.get() : stream_),
                  "copy");
}

absl::Status Launcher::UploadTable(std::span<const std::byte> bytes) {
  ABSL_RETURN_IF_ERROR(staging_.Upload(
      workspace_, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, /*may_pad=*/false));
  return staging_.Flush();
}

absl::StatusOr<kernels::MemberAddresses> Launcher::UploadAddresses(const Gemm& gemm) {
  const size_t count = gemm.products.size();
  std::vector<void*> addresses((gemm.products[0].results.c ? 4 : 3) * count);
  uintptr_t bits = 16;
  for (size_t i = 0; i < count; ++i) {
    const auto& [a, b, results, conjugate_a, conjugate_b] = gemm.products[i];
    size_t place = i;
    for (const View* view : {&a.elements, &b.elements, &results.d, &results.c}) {
      if (place >= addresses.size()) break;
      bits |= reinterpret_cast<uintptr_t>(addresses[place] = arena_(*view).data);
      place += count;
    }
  }
  ABSL_RETURN_IF_ERROR(UploadTable(std::as_bytes(std::span(addresses))));
  auto* const* table = reinterpret_cast<void* const*>(workspace_);
  return kernels::MemberAddresses{.a = table,
                                  .b = table + count,
                                  .c = table + 3 * count,
                                  .d = table + 2 * count,
                                  .count = std::ssize(gemm.products),
                                  .alignment = 1 << std::countr_zero(bits)};
}

absl::StatusOr<std::string_view> Launcher::EnqueueGemm(const Gemm& gemm, const Launch& launch) {
  if (gemm.products.size() > 1 || launch.kernel == Kernel::kMixed) return EnqueueList(gemm, launch);
  const auto arithmetic = gemm.arithmetic.Map(arena_);
  const auto product = gemm.products[0].Map(arena_);
  switch (launch.kernel) {
    case Kernel::kCublasLt:
      ABSL_RETURN_IF_ERROR(
          launch.tunable
              ? cublas_.MultiplyTuned(launch.shape, launch.algorithm, arithmetic, product)
              : cublas_.Multiply(launch.shape, launch.algorithm, arithmetic, product));
      return "cublaslt";
    case Kernel::kTiny:
      return Launched(kernels::TinyGemm(arithmetic, product, stream_), "tiny_gemm");
    case Kernel::kFewRows:
      return Launched(kernels::FewRowsGemm(arithmetic, product, stream_), "few_rows_gemm");
    case Kernel::kSplit:
      return Launched(kernels::SplitGemm(arithmetic, product, workspace_, stream_), "split_gemm");
    default:
      return Launched(kernels::GeneralGemm(arithmetic, product, stream_), "general_gemm");
  }
}

absl::StatusOr<std::string_view> Launcher::EnqueueList(const Gemm& gemm, const Launch& launch) {
  const auto arithmetic = gemm.arithmetic.Map(arena_);
  const auto first = gemm.products[0].Map(arena_);
  if (launch.kernel == Kernel::kTiny || launch.kernel == Kernel::kCublasBatched) {
    ABSL_ASSIGN_OR_RETURN(const kernels::MemberAddresses members, UploadAddresses(gemm));
    if (launch.kernel == Kernel::kTiny)
      return Launched(kernels::TinyGemm(arithmetic, first, members, stream_), "tiny_gemm");
    ABSL_RETURN_IF_ERROR(cublas_.MultiplyMany(launch.shape, arithmetic, members));
    return "cublas_batched";
  }
  const bool mixed = launch.kernel == Kernel::kMixed;
  const auto products = Bind(gemm.products, arena_);
  const kernels::WorkList list =
      mixed ? kernels::PackMixedGemm(products) : kernels::PackGeneralGemm(products);
  ABSL_RETURN_IF_ERROR(UploadTable(list.table));
  if (!mixed)
    return Launched(kernels::GeneralGemm(arithmetic, list, workspace_, stream_), "general_gemm");
  return Launched(kernels::MixedGemm(arithmetic, first.a.elements.type, first.results.d.type, list,
                                     workspace_, stream_),
                  "mixed_gemm");
}

absl::StatusOr<std::string_view> Launcher::EnqueueGrouped(const GroupedGemm& gemm,
                                                          const Launch& launch) {
  const auto rows = gemm.rows.Map(arena_);
  const auto experts = Bind(gemm.experts, arena_);
  if (launch.kernel != Kernel::kGrouped) {
    const kernels::WorkList list = kernels::PackGeneralGemm(rows, experts);
    ABSL_RETURN_IF_ERROR(UploadTable(list.table));
    return Launched(kernels::GeneralGemm(rows, list, workspace_, stream_), "general_gemm");
  }
  kernels::WorkList list;
  ABSL_RETURN_IF_ERROR(
      CudaStatus(kernels::PackGroupedGemm(experts, list), "describing the experts"));
  ABSL_RETURN_IF_ERROR(UploadTable(list.table));
  return Launched(kernels::GroupedGemm(rows, experts, workspace_, stream_), "grouped_gemm");
}

absl::StatusOr<std::string_view> Launcher::EnqueueMoves(const MoveScales& list) {
  if (list.arrays.size() == 1)
    return Launched(kernels::MoveScales(list.move, list.arrays[0].Map(arena_), stream_), "swizzle");
  const kernels::WorkList work = kernels::PackScaleArrays(list.move, Bind(list.arrays, arena_));
  ABSL_RETURN_IF_ERROR(UploadTable(work.table));
  return Launched(kernels::MoveScales(list.move, work, workspace_, stream_), "swizzle");
}

}  // namespace gemmd::server
