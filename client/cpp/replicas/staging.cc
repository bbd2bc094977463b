#include "client/cpp/replicas/staging.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "client/cpp/wire/cords.h"

namespace gemmd::client {
namespace {

using Kind = HostOperand::Kind;

// Smaller matrices stay in the message while it has room, because a chunk is a call of its own.
constexpr int64_t kSmallBytes = 64 << 10;

// Operands that share a temporary buffer.
class Shipment {
 public:
  void Add(const HostOperand& operand) {
    const Bytes& bytes = operand.matrix->bytes();
    // The tensor cores' widest loads want 256 bytes; tiny matrices are not worth the padding.
    const int64_t start = RoundUp(end_, bytes.size() >= 4096 ? 256 : 16);
    const auto [entry, is_new] = offsets_.try_emplace({bytes.data(), bytes.size()}, start);
    if (is_new) {
      uploads_.push_back({{}, start, bytes});
      end_ = start + bytes.size();
    }
    operand.field->clear_data();  // It may have been placed otherwise for another server.
    operand.field->mutable_buffer()->set_offset(entry->second);
    fields_.push_back(operand.field);
  }

  bool empty() const { return fields_.empty(); }

  // Makes the buffer, points the operands at it, and appends what must be written to `uploads`.
  std::shared_ptr<Hold> Reserve(Instance& instance, Deadline deadline,
                                std::vector<Upload>& uploads) {
    const Buffer buffer =
        instance.CreateBuffer({.bytes = end_, .lease = kTemporaryLease}, {}, deadline);
    for (v1::Matrix* field : fields_) field->mutable_buffer()->set_id(buffer.ref.id);
    for (Upload& upload : uploads_) {
      upload.buffer_id = buffer.ref.id;
      uploads.push_back(std::move(upload));
    }
    return buffer.ref.hold;
  }

 private:
  std::map<std::pair<const std::byte*, int64_t>, int64_t> offsets_;  // Repeats travel once.
  std::vector<v1::Matrix*> fields_;
  std::vector<Upload> uploads_;
  int64_t end_ = 0;
};

void Inline(const HostOperand& operand) {
  operand.field->clear_buffer();
  operand.field->set_data(ToCord(operand.matrix->bytes()));
}

// The first shipment is the one for operands whose size has been checked. Each of the others has a
// buffer to itself, so that the server refuses to read past its end.
std::vector<Shipment> Sort(const Manifest& manifest, const Instance& instance) {
  std::vector<Shipment> shipments(1);
  int64_t inlined = 0;
  for (const HostOperand& operand : manifest.operands) {
    const Matrix& matrix = *operand.matrix;
    const int64_t size = matrix.bytes().size();
    const bool shaped = operand.kind == Kind::kShaped;
    const bool fits = shaped ? size <= kSmallBytes && inlined + size <= instance.chunk_bytes()
                             : size <= instance.chunk_bytes() &&
                                   inlined + size <= instance.max_message_bytes() / 2;
    if (fits || size == 0 || operand.kind == Kind::kMustInline) {
      Inline(operand);
      inlined += size;
    } else if (shaped) {
      Matrix shape = matrix;
      if (!shape.batch_count) shape.batch_count = operand.batch_count;
      CheckSize(shape, matrix.bytes(), operand.name);
      shipments.front().Add(operand);
    } else {
      if (operand.kind == Kind::kGroup && matrix.rows == 0 && matrix.cols == 0) {
        operand.field->set_rows(1);
        operand.field->set_cols(size / BytesOf(operand.scale_type, 1));
      }
      shipments.emplace_back().Add(operand);
    }
  }
  return shipments;
}

// The upload that puts `host` where a described buffer has `resident`.
Upload UploadOf(const Matrix& host, const Matrix& resident, std::string_view name) {
  CheckSize(resident, host.bytes(), name);
  const auto& buffer = std::get<BufferRef>(resident.source);
  return {buffer.id, buffer.offset, host.bytes().Slice(0, resident.storage().SpanBytes())};
}

}  // namespace

Buffer Put(Instance& instance, const Matrix& matrix, std::chrono::milliseconds lease,
           const CallContext& context) {
  Buffer buffer =
      instance.CreateBuffer({.description = matrix, .lease = lease}, {}, context.deadline);
  std::vector<Upload> uploads;
  uploads.reserve(3);
  uploads.push_back(UploadOf(matrix, buffer.matrix, "the matrix"));
  if (matrix.scales) {
    const Scales& places = *buffer.matrix.scales;
    uploads.push_back(UploadOf(matrix.scales->matrix, places.matrix, "scales.matrix"));
    if (places.multiplier) {
      uploads.push_back(
          UploadOf(matrix.scales->multiplier, places.multiplier, "scales.multiplier"));
    }
  }
  instance.transfers().Write(uploads, context);
  return buffer;
}

bool NeedsUpload(const Footprint& footprint, const Instance& instance) {
  return footprint.operand_bytes > instance.chunk_bytes();
}

std::vector<std::shared_ptr<Hold>> PlaceOperands(const Manifest& manifest, Instance& instance,
                                                 const CallContext& context) {
  if (!NeedsUpload(manifest, instance)) {
    std::ranges::for_each(manifest.operands, Inline);
    return {};
  }
  std::vector<std::shared_ptr<Hold>> buffers;
  std::vector<Upload> uploads;
  for (Shipment& shipment : Sort(manifest, instance)) {
    if (!shipment.empty()) buffers.push_back(shipment.Reserve(instance, context.deadline, uploads));
  }
  instance.transfers().Write(uploads, context);
  return buffers;
}

bool FitsInReply(double all_results_bytes, const Instance& instance) {
  return all_results_bytes <= static_cast<double>(instance.chunk_bytes());
}

bool IsWorthADetour(double result_bytes) { return result_bytes > 4 * kSmallBytes; }

void Detour(Manifest& manifest, const ResultSlot& slot) {
  Encode(kTemporaryLease, *slot.field->mutable_new_buffer()->mutable_lease());
  manifest.creates_buffers = true;
}

void DetourLargeResults(Manifest& manifest, const Instance& instance) {
  if (FitsInReply(manifest.guessed_result_bytes, instance)) return;
  for (const ResultSlot& slot : manifest.slots) {
    if (IsWorthADetour(slot.guessed_bytes)) Detour(manifest, slot);
  }
}

void DetourAllResults(Manifest& manifest) {
  for (const ResultSlot& slot : manifest.slots) {
    if (slot.to_host) Detour(manifest, slot);
  }
}

void CheckSize(const Matrix& matrix, const Bytes& bytes, std::string_view name) {
  const Layout layout = matrix.storage();
  const int64_t least = layout.SpanBytes();
  const int64_t member = std::max(layout.rows * layout.row_stride, layout.cols * layout.col_stride);
  const int64_t padded = std::max(layout.batch * layout.batch_stride,
                                  (layout.batch - 1) * layout.batch_stride + member);
  if (bytes.size() >= least && bytes.size() <= BytesOf(layout.type, padded)) return;
  throw Error(ErrorCode::kInvalidArgument,
              std::string(name) + " has " + std::to_string(bytes.size()) +
                  " bytes but its type and shape need " + std::to_string(least),
              ErrorReason::kInvalidField);
}

}  // namespace gemmd::client
