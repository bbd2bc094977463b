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
#include "gemmd/kernels/search.h"
#include "gemmd/kernels/split_gemm.h"
#include "gemmd/kernels/swizzle.h"
#include "gemmd/kernels/weights_gemm.h"

namespace gemmd::server {
namespace {

using Kernel = Launch::Kernel;

absl::Status Launched(cudaError_t result) { return CudaStatus(result, "launching a kernel"); }

template <typename Item>
auto Bind(const std::vector<Item>& items, const Placement& placement) {
  std::vector<decltype(items[0].Map(placement))> bound;
  bound.reserve(items.size());
  for (const Item& item : items) bound.push_back(item.Map(placement));
  return bound;
}

}  // namespace

absl::Status Launcher::Clear(int slot) {
  return CudaStatus(
      cudaMemsetAsync(placement_.Address(slot), 0, executable_.plan().slots[slot].bytes, stream_),
      "clearing a result");
}

absl::Status Launcher::ClearChecks() {
  for (const int slot : executable_.arena().checks()) ABSL_RETURN_IF_ERROR(Clear(slot));
  return absl::OkStatus();
}

absl::Status Launcher::EnqueueAll(absl::FunctionRef<absl::Status(size_t)> before_step,
                                  absl::FunctionRef<bool(size_t)> confines) {
  const Dataflow& plan = executable_.plan();
  const std::vector<Arena::Clearing>& clearings = executable_.arena().clearings();
  auto clearing = clearings.begin();
  // Results are cleared even if there is no step.
  for (size_t i = 0;; ++i) {
    for (; clearing != clearings.end() && clearing->step == i; ++clearing) {
      ABSL_RETURN_IF_ERROR(Clear(clearing->slot));
    }
    if (i == plan.steps.size()) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(before_step(i));
    const Step& step = plan.steps[i];
    const Launch& launch = executable_.launches()[i];
    const absl::Status status =
        confines(i) ? EnqueueConfined(step.op, launch) : Enqueue(step.op, launch);
    if (!status.ok()) {
      return absl::InternalError(absl::StrCat("op ", step.origin, " failed in ",
                                              FamilyOf(step.op, launch), ": ", status.message()));
    }
  }
}

absl::Status Launcher::Enqueue(const Op& op, const Launch& launch) {
  if (launch.kernel == Kernel::kCopy)
    return EnqueueCopy(std::get<ops::Convert<View>>(op), launch.order);
  return std::visit(
      Overloaded{[&](const Gemm& gemm) { return EnqueueGemm(gemm, launch); },
                 [&](const MoveScales& list) { return EnqueueMoves(list); },
                 [&](const GroupedGemm& gemm) { return EnqueueGrouped(gemm, launch); },
                 [&](const ops::Search<View>& search) {
                   return Launched(kernels::Search(search.Map(placement_), workspace_, stream_));
                 },
                 [&](const auto& other) {
                   return Launched(kernels::Launch(other.Map(placement_), stream_));
                 }},
      op);
}

absl::Status Launcher::EnqueueConfined(const Op& op, const Launch& launch) {
  ABSL_RETURN_IF_ERROR(streams_.confined.Fork());
  stream_ = streams_.confined.get();
  absl::Status status = Enqueue(op, launch);
  stream_ = streams_.main.get();
  status.Update(streams_.confined.Join());
  return status;
}

absl::Status Launcher::EnqueueCopy(const ops::Convert<View>& op, Launch::Order order) {
  auto copy_on = [copy = op.Map(placement_)](cudaStream_t stream) {
    return Launched(cudaMemcpyAsync(copy.output.data, copy.input.elements.data, copy.output.cols,
                                    cudaMemcpyDefault, stream));
  };
  switch (order) {
    case Launch::Order::kAhead:
      if (!std::exchange(copying_ahead_, true)) {
        ABSL_RETURN_IF_ERROR(streams_.inbound.Fork());
      }
      ABSL_RETURN_IF_ERROR(copy_on(streams_.inbound.get()));
      return streams_.inbound.Join();
    case Launch::Order::kAside:
      ABSL_RETURN_IF_ERROR(streams_.outbound.Fork());
      return copy_on(streams_.outbound.get());
    case Launch::Order::kAfterAll:
      copying_ahead_ = false;
      ABSL_RETURN_IF_ERROR(streams_.outbound.Join());
      break;
    case Launch::Order::kInTurn:
      break;
  }
  return copy_on(stream_);
}

absl::StatusOr<std::byte*> Launcher::UploadTable(std::span<const std::byte> bytes) {
  if (bytes.empty()) return workspace_;
  if (recording_ != nullptr) {
    std::vector<std::byte>& tables = recording_->tables;
    const int64_t offset = RoundUp(std::ssize(tables), Arena::kAlignment);
    tables.resize(offset);
    tables.insert(tables.end(), bytes.begin(), bytes.end());
    return recording_->tables_on_device + offset;
  }
  ABSL_RETURN_IF_ERROR(streams_.staging.Upload(
      workspace_, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, /*may_pad=*/false));
  ABSL_RETURN_IF_ERROR(streams_.staging.Flush());
  if (confined()) {
    ABSL_RETURN_IF_ERROR(streams_.confined.Fork());
  }
  return workspace_;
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
      bits |= reinterpret_cast<uintptr_t>(addresses[place] = placement_(*view).data);
      place += count;
    }
  }
  ABSL_ASSIGN_OR_RETURN(std::byte* const uploaded,
                        UploadTable(std::as_bytes(std::span(addresses))));
  auto* const* table = reinterpret_cast<void* const*>(uploaded);
  return kernels::MemberAddresses{.a = table,
                                  .b = table + count,
                                  .c = table + 3 * count,
                                  .d = table + 2 * count,
                                  .count = std::ssize(gemm.products),
                                  .alignment = 1 << std::countr_zero(bits)};
}

absl::Status Launcher::EnqueueGemm(const Gemm& gemm, const Launch& launch) {
  if (gemm.products.size() > 1 || launch.kernel == Kernel::kMixed) return EnqueueList(gemm, launch);
  const auto arithmetic = gemm.arithmetic.Map(placement_);
  const auto product = gemm.products[0].Map(placement_);
  switch (launch.kernel) {
    case Kernel::kCublasLt:
      if (launch.tunable && recording_ == nullptr && !confined())
        return streams_.lt.MultiplyTuned(launch.shape, launch.algorithm, arithmetic, product);
      return streams_.lt.Multiply(launch.shape,
                                  launch.tunable
                                      ? streams_.lt.FastestSoFar(launch.shape, launch.algorithm)
                                      : launch.algorithm,
                                  arithmetic, product, stream_);
    case Kernel::kTiny:
      return Launched(kernels::TinyGemm(arithmetic, product, stream_));
    case Kernel::kFewRows:
      return Launched(kernels::FewRowsGemm(arithmetic, product, stream_));
    case Kernel::kWeights:
      return Launched(kernels::WeightsGemm(arithmetic, product, workspace_, stream_));
    case Kernel::kSplit:
      return Launched(kernels::SplitGemm(arithmetic, product, workspace_, stream_));
    default:
      return Launched(kernels::GeneralGemm(arithmetic, product, stream_));
  }
}

absl::Status Launcher::EnqueueList(const Gemm& gemm, const Launch& launch) {
  const auto arithmetic = gemm.arithmetic.Map(placement_);
  auto first = gemm.products[0].Map(placement_);
  if (launch.kernel == Kernel::kTiny || launch.kernel == Kernel::kCublasBatched) {
    ABSL_ASSIGN_OR_RETURN(const kernels::MemberAddresses members, UploadAddresses(gemm));
    if (launch.kernel == Kernel::kTiny)
      return Launched(kernels::TinyGemm(arithmetic, first, members, stream_));
    // The library takes each array of addresses in place of a matrix.
    auto array = [](const void* const* addresses) {
      return const_cast<void*>(static_cast<const void*>(addresses));
    };
    first.a.elements.data = array(members.a);
    first.b.elements.data = array(members.b);
    first.results = {.d = {first.results.d, array(members.d)}};
    return streams_.lt.Multiply(launch.shape, launch.algorithm, arithmetic, first, stream_);
  }
  const bool mixed = launch.kernel == Kernel::kMixed;
  const auto products = Bind(gemm.products, placement_);
  const kernels::WorkList list =
      mixed ? kernels::PackMixedGemm(products) : kernels::PackGeneralGemm(products);
  ABSL_ASSIGN_OR_RETURN(std::byte* const table, UploadTable(list.table));
  if (!mixed) return Launched(kernels::GeneralGemm(arithmetic, list, table, stream_));
  return Launched(kernels::MixedGemm(arithmetic, first.a.elements.type, first.results.d.type, list,
                                     table, stream_));
}

absl::Status Launcher::EnqueueGrouped(const GroupedGemm& gemm, const Launch& launch) {
  const auto rows = gemm.rows.Map(placement_);
  const auto experts = Bind(gemm.experts, placement_);
  if (launch.kernel == Kernel::kGrouped) {
    kernels::WorkList list;
    ABSL_RETURN_IF_ERROR(
        CudaStatus(kernels::PackGroupedGemm(experts, list), "describing the experts"));
    ABSL_ASSIGN_OR_RETURN(std::byte* const table, UploadTable(list.table));
    return Launched(kernels::GroupedGemm(rows, experts, table, stream_));
  }
  const bool mixed = launch.kernel == Kernel::kMixed;
  const bool narrow = launch.kernel == Kernel::kWeights;
  const kernels::WorkList list = narrow  ? kernels::PackWeightsGemm(experts)
                                 : mixed ? kernels::PackMixedGemm(rows, experts)
                                         : kernels::PackGeneralGemm(rows, experts);
  ABSL_ASSIGN_OR_RETURN(std::byte* const table, UploadTable(list.table));
  std::byte* const beyond = workspace_ + experts.size() * kernels::WorkList::kMostBytesPerEntry;
  return Launched(narrow  ? kernels::WeightsGemm(rows, experts, table, beyond, stream_)
                  : mixed ? kernels::MixedGemm(rows, list, table, beyond, stream_)
                          : kernels::GeneralGemm(rows, list, table, stream_));
}

absl::Status Launcher::EnqueueMoves(const MoveScales& list) {
  if (list.arrays.size() == 1)
    return Launched(kernels::MoveScales(list.move, list.arrays[0].Map(placement_), stream_));
  const kernels::WorkList work = kernels::PackScaleArrays(list.move, Bind(list.arrays, placement_));
  ABSL_ASSIGN_OR_RETURN(std::byte* const table, UploadTable(work.table));
  return Launched(kernels::MoveScales(list.move, work, table, stream_));
}

}  // namespace gemmd::server
