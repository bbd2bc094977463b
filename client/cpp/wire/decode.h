// Protobuf to public values.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "client/cpp/replicas/leases.h"
#include "client/cpp/transport/transfer.h"
#include "client/cpp/wire/encode.h"
#include "client/cpp/wire/payload.h"
#include "gemmd/buffer.h"
#include "gemmd/server_info.h"
#include "gemmd/v1/service.pb.h"

namespace gemmd::client {

// Host memory that has been set aside for matrices in buffers, and is not yet filled.
struct Fetches {
  std::vector<Download> downloads;
  std::vector<std::shared_ptr<Hold>> holds;

  // What `resident`, which has its shape and a buffer id, becomes once `downloads` are done. The
  // elements go to `memory` if that has an address.
  Matrix Add(const Matrix& resident, std::span<std::byte> memory = {});
};

// A server's reply to one call.
struct Answer {
  const google::protobuf::RepeatedPtrField<v1::OpResult>& results;
  const v1::CallStats& stats;
  Part part{};
  const std::vector<int>* ops = nullptr;  // Those that have a result here, if not all do.
};

// Results that took a detour through a buffer are added to `fetches`. Throws Error.
ProgramResult Decode(const Answer& answer, const Program& program,
                     std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches);
// Every reference in the result gets `hold`.
Buffer Decode(const v1::Buffer& buffer, const std::shared_ptr<Hold>& hold);
Failure Decode(const v1::ProgramError& error);
ServerInfo Decode(const v1::GetServerInfoResponse& info);

}  // namespace gemmd::client
