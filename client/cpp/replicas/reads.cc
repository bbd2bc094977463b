#include "client/cpp/replicas/reads.h"

#include <format>
#include <functional>
#include <utility>
#include <vector>

#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/encode.h"

namespace gemmd::client {
namespace {

constexpr int kMostVersions = 100;

// Bytes that are read with the shape of an earlier version would be nonsense.
void CheckAgrees(const Matrix& given, const Buffer& found) {
  const Matrix& known = found.matrix;
  const auto agrees = [](auto field, auto actual) { return !field || field == actual; };
  if (agrees(given.type, known.type) && agrees(given.rows, known.rows) &&
      agrees(given.cols, known.cols) && agrees(given.batch_count, known.batch_count.value_or(1))) {
    return;
  }
  throw Error(ErrorCode::kInvalidArgument,
              std::format("\"{}\" now holds {} x {} x {} {}, which is not the type and shape given "
                          "for it; get it again, or leave them unset",
                          found.name, known.batch_count.value_or(1), known.rows, known.cols,
                          NameOf(*known.type)),
              ErrorReason::kInvalidField);
}

// `matrix` with every buffer given by id, and with the description that it leaves to its buffer.
Matrix Resolve(Instance& instance, Matrix matrix, Deadline deadline) {
  auto* buffer = std::get_if<BufferRef>(&matrix.source);
  if (buffer == nullptr) return matrix;
  const bool shapeless = matrix.rows == 0 && matrix.cols == 0;
  if (buffer->id.empty() || (shapeless && buffer->offset == 0)) {
    const Buffer found = LookUp(instance, *buffer, deadline);
    if (found.matrix && buffer->offset == 0) {
      if (shapeless) return found.matrix;
      CheckAgrees(matrix, found);
    }
    buffer->id = found.ref.id;
  }
  if (!matrix.scales) return matrix;
  Scales scales = *matrix.scales;
  scales.matrix = Resolve(instance, scales.matrix, deadline);
  scales.multiplier = Resolve(instance, scales.multiplier, deadline);
  return matrix.WithScales(std::move(scales));
}

// Makes the downloads that `look_up` gives, and asks it again if one of their buffers goes.
void ReadOneVersion(Instance& instance, const CallContext& context,
                    const std::function<std::vector<Download>()>& look_up) {
  std::vector<std::string> failed_ids;
  for (int version = 0; version < kMostVersions; ++version) {
    const std::vector<Download> downloads = look_up();
    try {
      return instance.transfers().Read(downloads, context);
    } catch (const Error& error) {
      std::vector<std::string> ids;
      ids.reserve(downloads.size());
      for (const Download& download : downloads) ids.push_back(download.buffer_id);
      if (error.reason() != ErrorReason::kBufferNotFound || ids == failed_ids) throw;
      failed_ids = std::move(ids);
    }
  }
  throw Error(ErrorCode::kAborted,
              std::format("the name was published anew during each of {} attempts to read it",
                          kMostVersions));
}

}  // namespace

Buffer LookUp(Instance& instance, const BufferRef& buffer, Deadline deadline) {
  v1::GetBufferRequest request;
  Encode(buffer, *request.mutable_buffer());
  const auto response = instance.control().Attempt<v1::GetBufferResponse>(request, deadline);
  return Decode(response.buffer(), buffer.hold);
}

std::string IdOf(Instance& instance, const BufferRef& buffer, Deadline deadline) {
  return buffer.id.empty() ? LookUp(instance, buffer, deadline).ref.id : buffer.id;
}

Matrix Fetch(Instance& instance, const Matrix& matrix, const CallContext& context) {
  Matrix host;
  ReadOneVersion(instance, context, [&] {
    Fetches fetches;
    host = fetches.Add(Resolve(instance, matrix, context.deadline));
    return fetches.downloads;
  });
  host.window = matrix.window;
  return host;
}

void Read(Instance& instance, const BufferRef& from, std::span<std::byte> memory,
          const CallContext& context) {
  ReadOneVersion(instance, context, [&] {
    return std::vector<Download>{{IdOf(instance, from, context.deadline), from.offset, memory}};
  });
}

}  // namespace gemmd::client
