#include "client/cpp/wire/decode.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <string>
#include <utility>

#include "client/cpp/wire/cords.h"

namespace gemmd::client {
namespace {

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
  const bool huge = bytes >= 2 * kHugePage;
  void* memory = huge ? std::aligned_alloc(kHugePage, RoundUp(bytes, kHugePage))
                      : std::malloc(std::max<int64_t>(bytes, 1));
  if (memory == nullptr) {
    throw Error(ErrorCode::kResourceExhausted,
                "this process has no room for a result of " + std::to_string(bytes) + " bytes");
  }
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

// Gives `matrix` host memory of `bytes` bytes, the start of `memory` if that has an address.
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

Matrix DecodeMatrix(const v1::Matrix& field, const std::shared_ptr<Hold>& hold,
                    std::span<std::byte> memory = {});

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

Matrix DecodeMatrix(const v1::Matrix& field, const std::shared_ptr<Hold>& hold,
                    std::span<std::byte> memory) {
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
    // The caller's memory need not have room for padding after the last element.
    auto bytes = static_cast<int64_t>(field.data().size());
    if (memory.data() != nullptr) bytes = std::min(bytes, matrix.storage().SpanBytes());
    CopyCord(field.data(), Place(matrix, bytes, memory));
  }
  if (field.has_scales()) {
    Scales scales = DecodeRecipe(field.scales());
    scales.matrix = DecodeMatrix(field.scales().matrix(), hold);
    scales.multiplier = DecodeMatrix(field.scales().multiplier(), hold);
    matrix.scales = std::make_shared<const Scales>(std::move(scales));
  }
  return matrix;
}

// Walks a response in the order that the encoder walked its outputs.
class Decoder {
 public:
  Decoder(std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches)
      : slots_(slots), leases_(leases), fetches_(fetches) {}

  AnyResult Take(const v1::OpResult& result) {
    switch (result.kind_case()) {
      case v1::OpResult::kGemm:
        return TakeProduct(result.gemm());
      case v1::OpResult::kGemmStridedBatched:
        return TakeProduct(result.gemm_strided_batched());
      case v1::OpResult::kGemmArray:
        return TakeProducts(result.gemm_array());
      case v1::OpResult::kGemmGrouped:
        return GemmGroupedResult{Take(result.gemm_grouped().d())};
      case v1::OpResult::kSwizzleScales:
        return ScalesResult{TakeScales(result.swizzle_scales())};
      case v1::OpResult::kUnswizzleScales:
        return ScalesResult{TakeScales(result.unswizzle_scales())};
      case v1::OpResult::kBlockScalesToMxfp8:
        return ScalesResult{TakeScales(result.block_scales_to_mxfp8()),
                            result.block_scales_to_mxfp8().inexact_scales()};
      case v1::OpResult::kConvert:
        return MatrixResult{Take(result.convert().output())};
      case v1::OpResult::kDequantize:
        return MatrixResult{Take(result.dequantize().output())};
      case v1::OpResult::kElementwise:
        return MatrixResult{Take(result.elementwise().output())};
      case v1::OpResult::kQuantize:
        return QuantizeResult{Take(result.quantize().output()),
                              TakeIf(result.quantize().has_amax(), result.quantize().amax())};
      case v1::OpResult::kAddRmsNorm:
        return AddRmsNormResult{
            Take(result.add_rms_norm().output()),
            TakeIf(result.add_rms_norm().has_sum(), result.add_rms_norm().sum())};
      case v1::OpResult::kTopK:
        return TopKResult{Take(result.top_k().scores()), Take(result.top_k().indices())};
      default:
        Mismatch();
    }
  }

  void ExpectEnd() const {
    if (!slots_.empty()) Mismatch();
  }

 private:
  [[noreturn]] static void Mismatch() {
    throw Error(ErrorCode::kInternal, "the server's results do not match the program's outputs");
  }

  template <typename Response>
  GemmResult TakeProduct(const Response& response) {
    return {Take(response.d()), TakeIf(response.has_pre_activation(), response.pre_activation()),
            TakeIf(response.has_amax(), response.amax())};
  }

  GemmArrayResult TakeProducts(const v1::GemmArrayResponse& response) {
    GemmArrayResult array;
    array.results.reserve(response.results_size());
    for (const v1::GemmResponse& one : response.results()) {
      array.results.push_back(TakeProduct(one));
    }
    return array;
  }

  template <typename Response>
  std::vector<Scales> TakeScales(const Response& response) {
    std::vector<Scales> all;
    for (const v1::Scales& field : response.scales()) {
      all.push_back(DecodeRecipe(field));
      all.back().matrix = Take(field.matrix());
    }
    return all;
  }

  Matrix TakeIf(bool present, const v1::Matrix& field) { return present ? Take(field) : Matrix(); }

  Matrix Take(const v1::Matrix& field) {
    if (slots_.empty()) Mismatch();
    const ResultSlot& slot = slots_.front();
    slots_ = slots_.subspan(1);
    const auto& destination = slot.output->destination;
    if (const auto* buffer = std::get_if<BufferRef>(&destination)) {
      return DecodeMatrix(field, buffer->hold);
    }
    if (const auto* fresh = std::get_if<ToNewBuffer>(&destination)) {
      return DecodeMatrix(field, leases_.Keep(field.buffer().id(), fresh->lease));
    }
    const auto* host = std::get_if<ToHost>(&destination);
    const std::span<std::byte> memory = host != nullptr ? host->memory : std::span<std::byte>();
    // A repeated request_id gets the first call's reply, wherever that put its results.
    if (!field.has_buffer()) return DecodeMatrix(field, nullptr, memory);
    return fetches_.Add(DecodeMatrix(field, leases_.Keep(field.buffer().id(), kTemporaryLease)),
                        memory);
  }

  std::span<const ResultSlot> slots_;
  Leases& leases_;
  Fetches& fetches_;
};

}  // namespace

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

ProgramResult Decode(const v1::ExecuteResponse& response, std::span<const ResultSlot> slots,
                     Leases& leases, Fetches& fetches) {
  const v1::CallStats& stats = response.stats();
  ProgramResult result = {.stats = {stats.queue_seconds(), stats.copy_in_seconds(),
                                    stats.compute_seconds(), stats.copy_out_seconds(),
                                    stats.batch_size(), stats.kernel()}};
  result.results.reserve(response.results_size());
  Decoder decoder(slots, leases, fetches);
  for (const v1::OpResult& one : response.results()) result.results.push_back(decoder.Take(one));
  decoder.ExpectEnd();
  return result;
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
          .preloaded = buffer.preloaded()};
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
                     .max_connection_age = Decode(limits.max_connection_age())},
          .tenant = info.tenant()};
}

}  // namespace gemmd::client
