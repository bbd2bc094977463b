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

// Gives `matrix` host memory of `bytes` bytes, the start of `memory` if that has an address.
std::span<std::byte> Place(Matrix& matrix, int64_t bytes, std::span<std::byte> memory);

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
};

// Results that took a detour through a buffer are added to `fetches`. Throws Error.
ProgramResult Decode(const Answer& answer, const Program& program,
                     std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches);
// The same for an answer that has only the results of `ops`, which are the program's `steps`.
ProgramResult DecodeSome(const Answer& answer, std::span<const int> ops,
                         std::span<const size_t> steps, const Program& program,
                         std::span<const ResultSlot> slots, Leases& leases, Fetches& fetches);
// Where a server's `ops` are in `program`. Throws Error if they leave out a result for the host.
std::vector<size_t> StepsOf(std::span<const int> ops, const Program& program,
                            std::span<const ResultSlot> slots);
// Every reference in the result gets `hold`.
Buffer Decode(const v1::Buffer& buffer, const std::shared_ptr<Hold>& hold);
Failure Decode(const v1::ProgramError& error);
ServerInfo Decode(const v1::GetServerInfoResponse& info);

}  // namespace gemmd::client
