#include "server/preload/preloader.h"

#include <algorithm>
#include <cstring>
#include <map>

#include <absl/log/log.h>
#include <absl/time/clock.h>

#include "common/tensor/numbers.h"
#include "server/base/errors.h"

namespace gemmd::server {
namespace {

constexpr int64_t kChunkBytes = 8 << 20;
// The cause may have been a lack of memory, or a file system that was away.
constexpr absl::Duration kRetryInterval = absl::Seconds(30);

// Equal for two weights only if their bytes and their meaning are.
std::string SourceOf(const Weight& weight, std::span<const FolderFile> files) {
  std::string source = absl::StrCat(weight.name, weight.description.columnwise ? "\ncolumns" : "");
  for (const Weight::Part& part : weight.parts) {
    absl::StrAppend(&source, "\n", files[part.tensor->file].stamp, "+", part.tensor->offset);
  }
  return source;
}

// One line for each reason, since a model repeats its format in every layer.
void Warn(const LeftOut& left_out) {
  std::map<std::string_view, std::vector<std::string_view>> by_reason;
  for (const auto& [name, why] : left_out) by_reason[why].push_back(name);
  for (const auto& [why, names] : by_reason) {
    LOG(WARNING) << "not preloading " << Quoted(names[0])
                 << (names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "")
                 << ", because " << why;
  }
}

template <DataType kType>
std::string ToF32(std::string_view stored, Weight::Change change) {
  std::string floats;
  RawOf<BitsOf(kType)> raw = {};
  for (size_t at = 0; at < stored.size(); at += sizeof(raw)) {
    std::memcpy(&raw, stored.data() + at, sizeof(raw));
    float value = Decode<float, kType>(raw);
    if (change == Weight::Change::kToF32Reciprocal) value = 1 / value;
    if (change == Weight::Change::kToF32Over127) value /= 127;
    floats.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  return floats;
}

std::string Changed(std::string stored, const Weight::Part& part) {
  using enum DataType;
  if (part.change == Weight::Change::kNone) return stored;
  const DataType type = part.tensor->type;
  const auto convert = type == kF32    ? ToF32<kF32>
                       : type == kF16  ? ToF32<kF16>
                       : type == kBF16 ? ToF32<kBF16>
                                       : ToF32<kF8E8M0>;
  return convert(stored, part.change);
}

}  // namespace

absl::Status Preloader::About(const absl::Status& status) const {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("--preload ", Quoted(folder_), " ", status.message())};
}

absl::Status Preloader::Load() {
  polled_ = tried_ = ListFolder(folder_);
  return About(Publish(tried_));
}

void Preloader::Poll() {
  const Listing before = std::exchange(polled_, ListFolder(folder_));
  if (polled_ != before || (polled_ == tried_ && absl::Now() < retry_at_)) return;
  tried_ = polled_;
  const absl::Status status = About(Publish(tried_));
  if (absl::IsCancelled(status)) return;
  if (!status.ok()) LOG(ERROR) << status.message() << "; the old weights stay";
  retry_at_ = status.ok() ? absl::InfiniteFuture() : absl::Now() + kRetryInterval;
  failing_ = !status.ok();
}

absl::Status Preloader::Publish(const Listing& files) {
  ABSL_RETURN_IF_ERROR(files.status());
  ABSL_ASSIGN_OR_RETURN(const Inventory inventory, ReadInventory(folder_, *files));
  ABSL_ASSIGN_OR_RETURN(const Weights weights, AssembleWeights(inventory));

  int64_t new_bytes = 0;
  for (const Weight& weight : weights.served) {
    ABSL_RETURN_IF_ERROR(CheckZeros(weight, *files));
    if (!published_.contains(SourceOf(weight, *files))) new_bytes += weight.bytes;
  }
  const Budget& memory = store_.resident_bytes();
  if (new_bytes > memory.limit() - memory.used()) {
    return Error(Reason::kOutOfMemory, "needs ", new_bytes, " bytes, but ", memory.used(), " of ",
                 memory.limit(), " (max_resident_bytes) are in use");
  }

  absl::flat_hash_map<std::string, BufferInfo> by_source;
  std::vector<BufferInfo> buffers;
  for (const Weight& weight : weights.served) {
    const std::string source = SourceOf(weight, *files);
    const auto old = published_.find(source);
    ABSL_ASSIGN_OR_RETURN(by_source[source],
                          old != published_.end() ? old->second : Upload(weight, *files));
    buffers.push_back(by_source[source]);
  }
  if (ListFolder(folder_) != files) return absl::AbortedError("changed while it was read");
  store_.SetPreloaded(buffers);
  published_ = std::move(by_source);
  Warn(weights.left_out);
  LOG(INFO) << "preloaded " << buffers.size() << " matrices from " << Quoted(folder_)
            << ", reading " << new_bytes << " bytes";
  return absl::OkStatus();
}

absl::Status Preloader::CheckZeros(const Weight& weight, std::span<const FolderFile> files) const {
  for (const auto& [name, tensor] : weight.zeros) {
    for (int64_t done = 0; done < tensor->bytes; done += kChunkBytes) {
      ABSL_ASSIGN_OR_RETURN(const std::string chunk,
                            ReadRange(folder_, files[tensor->file], tensor->offset + done,
                                      std::min(kChunkBytes, tensor->bytes - done)));
      if (chunk.find_first_not_of('\0') == std::string::npos) continue;
      return absl::InvalidArgumentError(absl::StrCat("cannot be used: gemmd can apply ",
                                                     Quoted(name), " only if it is all zeros"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<BufferInfo> Preloader::Upload(const Weight& weight,
                                             std::span<const FolderFile> files) {
  absl::StatusOr<BufferInfo> buffer =
      store_.Reserve({store_.NewId(), kPreloaded, weight.bytes, weight.description},
                     /*shared=*/false, [&](int64_t bytes) { return backend_.Allocate(bytes); });
  if (!buffer.ok()) {
    return Error(ReasonOf(buffer.status()), "has ", Quoted(weight.name), ", which ",
                 buffer.status().message());
  }
  buffer->name = weight.name;
  for (const Weight::Part& part : weight.parts) {
    const StoredTensor& tensor = *part.tensor;
    int64_t offset = part.offset;
    for (int64_t done = 0; done < tensor.bytes; done += kChunkBytes) {
      if (stopping_()) return absl::CancelledError("was not loaded, since the server is stopping");
      ABSL_ASSIGN_OR_RETURN(std::string chunk,
                            ReadRange(folder_, files[tensor.file], tensor.offset + done,
                                      std::min(kChunkBytes, tensor.bytes - done)));
      chunk = Changed(std::move(chunk), part);
      const int64_t at = std::exchange(offset, offset + std::ssize(chunk));
      ABSL_RETURN_IF_ERROR(Write(*buffer, at, std::move(chunk)));
    }
  }
  return buffer;
}

absl::Status Preloader::Write(const BufferInfo& buffer, int64_t offset, std::string bytes) {
  Dataflow flow = {{{.bytes = std::ssize(bytes), .buffer = 0, .base = offset, .input = 0}}};
  Bindings bindings = {{absl::Cord(std::move(bytes))}, {buffer.memory}};
  const absl::Status status = RunOnce(backend_, *lane_, std::move(flow), bindings);
  return status.ok() ? status : Error(ReasonOf(status), "cannot be uploaded: ", status.message());
}

}  // namespace gemmd::server
