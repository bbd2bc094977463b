#include "client/cpp/replicas/instance.h"

#include <algorithm>
#include <format>
#include <utility>

#include "client/cpp/wire/decode.h"
#include "client/cpp/wire/encode.h"

namespace gemmd::client {
namespace {

// Beyond this, parallel chunks are quicker than one message.
constexpr int64_t kChunkBytes = 2 << 20;

v1::CreateBufferResponse Create(Connection& connection, const BufferSpec& spec, bool shared,
                                const std::string& request_id, Deadline deadline) {
  v1::CreateBufferRequest request;
  request.set_bytes(spec.bytes);
  if (spec.description) EncodeDescription(*spec.description, *request.mutable_description());
  Encode(spec.lease, *request.mutable_lease());
  request.set_shared_memory(shared);
  request.mutable_options()->set_request_id(request_id.empty() ? NewRequestId() : request_id);
  return connection.Call<v1::CreateBufferResponse>(request, deadline);
}

}  // namespace

Instance::Instance(std::shared_ptr<Connection> control, const ServerLimits& limits,
                   const ClientOptions& options)
    : control_(std::move(control)),
      limits_(limits),
      leases_(std::make_shared<Leases>(control_, limits_.max_list_entries)),
      transfers_(control_, std::max(options.bulk_connections, 1),
                 std::max<int64_t>(limits_.max_message_bytes / 4, 1)),
      shared_memory_(std::min(options.shared_region_bytes, limits_.max_shared_bytes)) {}

int64_t Instance::chunk_bytes() const {
  return std::clamp<int64_t>(limits_.max_message_bytes / 4, 1, kChunkBytes);
}

void Instance::RequireRelease02(std::string_view feature, Deadline deadline) {
  if (!is_release_0_1_) return;
  // It may have been upgraded since.
  NoteVersion(
      control_->Attempt<v1::GetServerInfoResponse>(v1::GetServerInfoRequest(), deadline).version());
  if (!is_release_0_1_) return;
  throw Error(
      ErrorCode::kUnimplemented,
      std::format("gemmd at {} has no {}; that takes release 0.2.0", control_->name(), feature));
}

Buffer Instance::CreateBuffer(const BufferSpec& spec, const std::string& request_id,
                              Deadline deadline) {
  const auto response = Create(*control_, spec, false, request_id, deadline);
  return Decode(response.buffer(), leases_->Keep(response.buffer().id(), spec.lease));
}

SharedBlock Instance::AllocateShared(int64_t bytes, Deadline deadline) {
  return shared_memory_.Allocate(bytes, deadline, [&](int64_t region_bytes) {
    const BufferSpec spec = {.bytes = region_bytes, .lease = kTemporaryLease};
    const auto response = Create(*control_, spec, true, {}, deadline);
    return Handover{Decode(response.buffer(), leases_->Keep(response.buffer().id(), spec.lease)),
                    response.handover().socket(), response.handover().ticket()};
  });
}

}  // namespace gemmd::client
