#include "client/cpp/wire/decode.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <numeric>
#include <string>
#include <utility>

#include "client/cpp/wire/cords.h"
#include "client/cpp/wire/ops.h"

namespace gemmd::client {
namespace {

[[noreturn]] void Mismatch() {
  throw Error(ErrorCode::kInternal, "the server's results do not match the program's outputs");
}

std::chrono::milliseconds Decode(const google::protobuf::Duration& duration) {
  return std::chrono::milliseconds(duration.seconds() * 1000 + duration.nanos() / 1'000'000);
}

CuteLayout DecodeLayout(const v1::CuteLayout& field) {
  return {{field.row_shape().begin(), field.row_shape().end()},
          {field.row_stride().begin(), field.row_stride().end()},
          {field.col_shape().begin(), field.col_shape().end()},
          {field.col_stride().begin(), field.col_stride().end()},
          {field.swizzle().bits(), field.swizzle().base(), field.swizzle().shift()}};
}

// Uninitialized. Large results get huge pages, because faulting in small ones costs more than the
// copy that fills them.
std::shared_ptr<std::byte> Allocate(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes <= 64 << 10) {  // In one allocation with its count.
    const auto block =
        std::make_shared_for_overwrite<std::max_align_t[]>(bytes / sizeof(std::max_align_t) + 1);
    return {block, reinterpret_cast<std::byte*>(block.get())};
  }
  const bool huge = bytes >= 2 * kHugePage;
  void* memory =
      huge ? std::aligned_alloc(kHugePage, RoundUp(bytes, kHugePage)) : std::malloc(bytes);
  if (memory == nullptr) {
    throw Error(ErrorCode::kResourceExhausted,
                "this process has no room for a result of " + std::to_string(bytes) + " bytes");
  }
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

Scales DecodeRecipe(const v1::Scales& field) {
  return {
      static_cast<Recipe>(field.recipe()),
      field.orientation() == v1::ORIENTATION_COLUMNWISE ? Orientation::kColumnwise
                                                        : Orientation::kRowwise,
      field.layout() == v1::SCALE_LAYOUT_SWIZZLED ? ScaleLayout::kSwizzled : ScaleLayout::kCompact};
}

Window DecodeWindow(const v1::Window& field) {
  Window window = {field.row(), field.col()};
  if (field.has_rows()) window.rows = field.rows();
  if (field.has_cols()) window.cols = field.cols();
  return window;
}

Matrix DecodeMatrix(const v1::Matrix& field, const std::shared_ptr<Hold>& hold, Part part = {},
                    std::span<std::byte> memory = {}) {
  Matrix matrix = {.rows = field.rows(),
                   .cols = field.cols(),
                   .order = static_cast<Order>(field.order()),
                   .leading_dimension = field.leading_dimension(),
                   .interleave = field.interleave()};
  if (field.has_cute_layout()) matrix = matrix.WithLayout(DecodeLayout(field.cute_layout()));
  if (field.type() != v1::DATA_TYPE_UNSPECIFIED) matrix.type = static_cast<DataType>(field.type());
  if (field.has_batch_count()) matrix.batch_count = field.batch_count();
  if (field.has_batch_stride()) matrix.batch_stride = field.batch_stride();
  if (field.has_window()) matrix.window = DecodeWindow(field.window());
  if (field.has_buffer()) {
    const v1::BufferRef& buffer = field.buffer();
    matrix.source = BufferRef{buffer.id(), buffer.name(), buffer.offset(), hold};
  } else if (!field.value().empty()) {
    matrix.source = ValueRef{field.value()};
  } else if (matrix.type) {
    const auto [share, rest] = std::div(static_cast<int64_t>(field.data().size()), part.count);
    if (rest != 0) Mismatch();
    // The caller's memory need not have room for padding after the last element.
    int64_t bytes = share;
    if (memory.data() != nullptr) bytes = std::min(bytes, matrix.storage().SpanBytes());
    CopyCord(field.data(), Place(matrix, bytes, memory), part.index * share);
  }
  if (field.has_scales()) {
    Scales scales = DecodeRecipe(field.scales());
    scales.matrix = DecodeMatrix(field.scales().matrix(), hold, part);
    scales.multiplier = DecodeMatrix(field.scales().multiplier(), hold, part);
    matrix.scales = std::make_shared<const Scales>(std::move(scales));
  }
  if (!field.has_view()) return matrix;
  const v1::View& view = field.view();
  return matrix.WithView({{view.shape().begin(), view.shape().end()},
                          {view.strides().begin(), view.strides().end()},
                          view.offset()});
}

}  // namespace

std::span<std::byte> Place(Matrix& matrix, int64_t bytes, std::span<std::byte> memory) {
  std::shared_ptr<std::byte> owner;
  if (memory.data() == nullptr) {
    owner = Allocate(bytes);
    memory = {owner.get(), static_cast<size_t>(bytes)};
  } else if (std::ssize(memory) < bytes) {
    throw Error(ErrorCode::kInvalidArgument,
                "output.memory has " + std::to_string(memory.size()) +
                    " bytes but the result needs " + std::to_string(bytes),
                ErrorReason::kInvalidField);
  }
  matrix.source = Bytes(memory.first(bytes), std::move(owner));
  return memory.first(bytes);
}

Matrix Decoder::Take(const v1::Matrix& field) {
  // A result of another kind of op leaves this one's fields unset.
  if (slots.empty() || &field == &v1::Matrix::default_instance()) Mismatch();
  const Output& output = *slots.front().output;
  const auto& destination = output.destination;
  slots = slots.subspan(1);
  if (const BufferRef* buffer = BufferOf(output)) return DecodeMatrix(field, buffer->hold);
  if (const auto* fresh = std::get_if<ToNewBuffer>(&destination)) {
    return DecodeMatrix(field, leases_.Keep(field.buffer().id(), fresh->lease));
  }
  const auto* host = std::get_if<ToHost>(&destination);
  const std::span<std::byte> memory = host != nullptr ? host->memory : std::span<std::byte>();
  // A repeated request_id gets the first call's reply, wherever that put its results.
  if (!field.has_buffer()) return DecodeMatrix(field, nullptr, part_, memory);
  return fetches_.Add(DecodeMatrix(field, leases_.Keep(field.buffer().id(), kTemporaryLease)),
                      memory);
}

Scales Decoder::Take(const v1::Scales& field) {
  Scales scales = DecodeRecipe(field);
  scales.matrix = Take(field.matrix());
  return scales;
}

Matrix Fetches::Add(const Matrix& resident, std::span<std::byte> memory) {
  const auto* buffer = std::get_if<BufferRef>(&resident.source);
  if (buffer == nullptr) return resident;
  Matrix host = resident;
  downloads.push_back(
      {buffer->id, buffer->offset, Place(host, resident.storage().SpanBytes(), memory)});
  holds.push_back(buffer->hold);
  if (!resident.scales) return host;
  Scales scales = *resident.scales;
  scales.matrix = Add(scales.matrix);
  scales.multiplier = Add(scales.multiplier);
  return host.WithScales(std::move(scales));
}

ProgramResult Decode(const Answer& answer, const Program& program,
                     std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches) {
  // Only a prepared program can have inputs, so here the ops and the steps are the same.
  absl::InlinedVector<int, 4> ops(program.ops().size());
  std::iota(ops.begin(), ops.end(), 0);
  const absl::InlinedVector<size_t, 4> steps(ops.begin(), ops.end());
  return DecodeSome(answer, ops, steps, program, slots, leases, fetches);
}

ProgramResult DecodeSome(const Answer& answer, std::span<const int> ops,
                         std::span<const size_t> steps, const Program& program,
                         std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches) {
  const v1::CallStats& stats = answer.stats;
  ProgramResult result = {.stats = {stats.queue_seconds(), stats.copy_in_seconds(),
                                    stats.compute_seconds(), stats.copy_out_seconds(),
                                    stats.batch_size(), stats.kernel()}};
  if (std::ssize(ops) != answer.results.size()) Mismatch();
  result.results.reserve(ops.size());
  Decoder decoder(answer.part, leases, fetches);
  for (int i = 0; i < answer.results.size(); ++i) {
    decoder.slots = std::ranges::equal_range(slots, ops[i], {}, &ResultSlot::op);
    DecodeOp(decoder, program.ops()[steps[i]], answer.results[i], result.results);
    if (!decoder.slots.empty()) Mismatch();
  }
  return result;
}

std::vector<size_t> StepsOf(std::span<const int> ops, const Program& program,
                            std::span<const ResultSlot> slots) {
  for (const ResultSlot& slot : slots) {
    if (slot.to_host && !std::ranges::binary_search(ops, slot.op)) Mismatch();
  }
  std::vector<size_t> steps;
  int op = 0;  // Inputs are no ops to the server.
  for (size_t step = 0; step < program.ops().size() && steps.size() < ops.size(); ++step) {
    if (!std::holds_alternative<ProgramInput>(program.ops()[step]) && op++ == ops[steps.size()])
      steps.push_back(step);
  }
  if (steps.size() != ops.size()) Mismatch();
  return steps;
}

Buffer Decode(const v1::Buffer& buffer, const std::shared_ptr<Hold>& hold) {
  Matrix matrix = DecodeMatrix(buffer.matrix(), hold);
  if (auto* place = std::get_if<BufferRef>(&matrix.source)) place->name = buffer.name();
  return {.ref = {.id = buffer.id(), .name = buffer.name(), .hold = hold},
          .name = buffer.name(),
          .bytes = buffer.bytes(),
          .matrix = std::move(matrix),
          .lease = Decode(buffer.lease()),
          .shared_memory = buffer.shared_memory(),
          .preloaded = buffer.preloaded(),
          .writable = buffer.writable()};
}

Failure Decode(const v1::ProgramError& error) {
  const auto code = static_cast<ErrorCode>(error.code());
  const auto reason = static_cast<ErrorReason>(error.reason());
  std::optional<std::chrono::nanoseconds> delay;
  if (error.has_retry_delay()) {
    delay = std::chrono::seconds(error.retry_delay().seconds()) +
            std::chrono::nanoseconds(error.retry_delay().nanos());
  }
  Failure failure({code, error.message(), reason, delay});
  failure.lost = IsLoss(code, reason);
  return failure;
}

ServerInfo Decode(const v1::GetServerInfoResponse& info) {
  const v1::Limits& limits = info.limits();
  return {.version = info.version(),
          .instance_id = info.instance_id(),
          .direct_address = info.direct_address(),
          .backend = info.backend(),
          .device = info.device(),
          .compute_capability = info.compute_capability(),
          .memory_bytes = info.memory_bytes(),
          .resident_bytes = info.resident_bytes(),
          .lanes = info.lanes(),
          .limits = {.max_message_bytes = limits.max_message_bytes(),
                     .max_list_entries = limits.max_list_entries(),
                     .max_ops = limits.max_ops(),
                     .max_run_time = Decode(limits.max_run_time()),
                     .max_queued_requests = limits.max_queued_requests(),
                     .max_queued_bytes = limits.max_queued_bytes(),
                     .max_resident_bytes = limits.max_resident_bytes(),
                     .max_shared_bytes = limits.max_shared_bytes(),
                     .max_buffers = limits.max_buffers(),
                     .stream_window_bytes = limits.stream_window_bytes(),
                     .request_id_window = limits.request_id_window(),
                     .max_tenant_resident_bytes = limits.max_tenant_resident_bytes(),
                     .max_tenant_shared_bytes = limits.max_tenant_shared_bytes(),
                     .max_tenant_buffers = limits.max_tenant_buffers(),
                     .max_connections = limits.max_connections(),
                     .max_connection_calls = limits.max_connection_calls(),
                     .max_transport_bytes = limits.max_transport_bytes(),
                     .max_connection_age = Decode(limits.max_connection_age()),
                     .max_tenant_programs = limits.max_tenant_programs(),
                     .max_tenant_program_bytes = limits.max_tenant_program_bytes(),
                     .max_tenant_graphs = limits.max_tenant_graphs(),
                     .max_tenant_graph_bytes = limits.max_tenant_graph_bytes()},
          .tenant = info.tenant(),
          .blas_library = info.blas_library()};
}

}  // namespace gemmd::client
