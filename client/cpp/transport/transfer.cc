#include "client/cpp/transport/transfer.h"

#include <algorithm>
#include <utility>

#include "client/cpp/wire/cords.h"
#include "gemmd/v1/buffer.pb.h"

namespace gemmd::client {
namespace {

constexpr int kChunksPerConnection = 2;
constexpr int64_t kLargestGap = 255;
// Up to here a chunk is a small call, not worth opening a bulk connection for.
constexpr int64_t kSmallChunkBytes = 64 << 10;
// A chunk is sent, received and copied in turn. A short transfer spends much of its time starting
// and ending that pipeline, and a fifth less with smaller chunks. A long one gains a tenth from
// making fewer calls.
constexpr int64_t kShortTransferBytes = 128 << 20;
constexpr int64_t kShortChunkBytes = 1 << 20;
constexpr int64_t kLongChunkBytes = 4 << 20;

// A run of one buffer that is written by one call.
struct WriteChunk {
  struct Piece {
    int64_t gap;  // Zeros before it.
    Bytes bytes;
  };

  const std::string* buffer_id;
  int64_t offset;
  int64_t end;
  std::vector<Piece> pieces;
};

std::vector<WriteChunk> CutIntoChunks(std::span<const Upload> uploads, int64_t chunk_bytes) {
  std::vector<WriteChunk> chunks;
  for (const Upload& upload : uploads) {
    for (int64_t done = 0; done < upload.bytes.size(); done += chunk_bytes) {
      const int64_t offset = upload.offset + done;
      const int64_t size = std::min(chunk_bytes, upload.bytes.size() - done);
      const auto fits_in = [&](const WriteChunk& last) {
        return *last.buffer_id == upload.buffer_id && offset >= last.end &&
               offset - last.end <= kLargestGap && offset + size - last.offset <= chunk_bytes;
      };
      if (chunks.empty() || !fits_in(chunks.back())) {
        chunks.push_back({&upload.buffer_id, offset, offset});
      }
      WriteChunk& chunk = chunks.back();
      chunk.pieces.push_back({offset - chunk.end, upload.bytes.Slice(done, size)});
      chunk.end = offset + size;
    }
  }
  return chunks;
}

// Keeps the offsets of chunks from overflowing; the server checks them against the buffer.
void CheckOffset(int64_t offset) {
  if (offset >= 0 && offset <= int64_t{1} << 62) return;
  throw Error(ErrorCode::kOutOfRange,
              "buffer.offset is " + std::to_string(offset) + ", which is outside any buffer",
              ErrorReason::kOutOfBounds);
}

}  // namespace

Transfers::Transfers(std::shared_ptr<Connection> control, int connections, int64_t most_chunk_bytes)
    : control_(std::move(control)),
      most_chunk_bytes_(most_chunk_bytes),
      bulk_(connections),
      threads_(connections * kChunksPerConnection) {}

int64_t Transfers::ChunkBytesFor(int64_t total_bytes) const {
  return std::min(most_chunk_bytes_,
                  total_bytes > kShortTransferBytes ? kLongChunkBytes : kShortChunkBytes);
}

template <typename Response, typename Request>
Response Transfers::Send(const Request& request, int64_t bytes, Deadline deadline) {
  if (bytes <= kSmallChunkBytes) return control_->Call<Response>(request, deadline);
  std::unique_lock lock(mutex_);
  std::shared_ptr<Connection>& slot = bulk_[turn_++ % bulk_.size()];
  if (!slot) slot = control_->ForChunks();
  const std::shared_ptr<Connection> connection = slot;
  lock.unlock();
  try {
    return connection->Call<Response>(request, deadline);
  } catch (const Error& error) {
    if (error.reason() != ErrorReason::kWrongInstance) throw;
  }
  // A balancer sent this connection to another replica. Dialing anew until one lands on the
  // buffer's leaves, in time, only connections that do.
  lock.lock();
  if (slot == connection) slot = nullptr;
  lock.unlock();
  return control_->Call<Response>(request, deadline);
}

void Transfers::ForEachChunk(int64_t chunks, int64_t total_bytes, const CallContext& context,
                             const std::function<int64_t(int64_t)>& move) {
  std::mutex progress_mutex;
  int64_t done = 0;
  threads_.ForEach(chunks, [&](int64_t index) {
    if (cancelled_) throw Error(ErrorCode::kCancelled, "the client was destroyed");
    const int64_t moved = move(index);
    if (!context.options.progress) return;
    const std::lock_guard lock(progress_mutex);
    context.options.progress(done += moved, total_bytes);
  });
}

v1::ExecuteResponse Transfers::Execute(const v1::ExecuteRequest& request, Deadline deadline) {
  return Send<v1::ExecuteResponse>(request, most_chunk_bytes_, deadline);
}

void Transfers::Write(std::span<const Upload> uploads, const CallContext& context) {
  for (const Upload& upload : uploads) CheckOffset(upload.offset);
  int64_t given = 0;
  for (const Upload& upload : uploads) given += upload.bytes.size();
  const std::vector<WriteChunk> chunks = CutIntoChunks(uploads, ChunkBytesFor(given));
  int64_t total = 0;
  for (const WriteChunk& chunk : chunks) total += chunk.end - chunk.offset;
  ForEachChunk(std::ssize(chunks), total, context, [&](int64_t index) {
    static constexpr char kZeros[kLargestGap] = {};
    const WriteChunk& chunk = chunks[index];
    absl::Cord data;
    for (const WriteChunk::Piece& piece : chunk.pieces) {
      data.Append(std::string_view(kZeros, piece.gap));
      data.Append(ToCord(piece.bytes));
    }
    v1::WriteBufferRequest request;
    request.mutable_buffer()->set_id(*chunk.buffer_id);
    request.mutable_buffer()->set_offset(chunk.offset);
    request.set_data(data);
    request.mutable_options()->set_request_id(NewRequestId());
    Send<v1::WriteBufferResponse>(request, chunk.end - chunk.offset, context.deadline);
    return chunk.end - chunk.offset;
  });
}

void Transfers::Read(std::span<const Download> downloads, const CallContext& context) {
  std::vector<std::pair<const Download*, int64_t>> chunks;  // With the start in `memory`.
  int64_t total = 0;
  for (const Download& download : downloads) total += std::ssize(download.memory);
  const int64_t chunk_bytes = ChunkBytesFor(total);
  for (const Download& download : downloads) {
    CheckOffset(download.offset);
    for (int64_t start = 0; start < std::ssize(download.memory); start += chunk_bytes)
      chunks.emplace_back(&download, start);
  }
  ForEachChunk(std::ssize(chunks), total, context, [&](int64_t index) {
    const auto [download, start] = chunks[index];
    const int64_t size = std::min(chunk_bytes, std::ssize(download->memory) - start);
    v1::ReadBufferRequest request;
    request.mutable_buffer()->set_id(download->buffer_id);
    request.mutable_buffer()->set_offset(download->offset + start);
    request.set_bytes(size);
    const auto response = Send<v1::ReadBufferResponse>(request, size, context.deadline);
    if (std::cmp_not_equal(response.data().size(), size)) {
      throw Error(ErrorCode::kDataLoss, "the server sent a chunk of the wrong size");
    }
    CopyCord(response.data(), download->memory.subspan(start, size));
    return size;
  });
}

}  // namespace gemmd::client
