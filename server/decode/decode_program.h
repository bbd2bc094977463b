// Whole requests, from their wire form to programs.
#pragma once

#include <vector>

#include "gemmd/v1/prepared.pb.h"
#include "server/decode/decoder.h"

namespace gemmd::server {

// Any request that the device has to run, but a call of a prepared program. `response` is an empty
// one of its type.
absl::Status DecodeRequest(Decoder& decoder, const Message& request, Message& response);

// A call of `definition` or, without one, an example with the inputs as they are declared. Returns
// the indices of the ops whose results are in `response`.
absl::StatusOr<std::vector<int>> DecodePrepared(Decoder& decoder,
                                                const v1::PrepareProgramRequest& definition,
                                                const v1::RunProgramRequest* call,
                                                v1::ExecuteResponse& response);

}  // namespace gemmd::server
