// Decides which of a call's matrices travel in its messages and which through temporary buffers.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "client/cpp/replicas/instance.h"
#include "client/cpp/wire/encode.h"

namespace gemmd::client {

// A new buffer that holds a host matrix and its scales. Throws Error.
Buffer Put(Instance& instance, const Matrix& matrix, std::chrono::milliseconds lease,
           const CallContext& context);

// Whether PlaceOperands will block.
bool NeedsUpload(const Footprint& footprint, const Instance& instance);

// Gives every host operand a source, uploading those that are too much for the message. Returns
// the temporary buffers, to be kept until the call is over. Throws Error.
std::vector<std::shared_ptr<Hold>> PlaceOperands(const Manifest& manifest, Instance& instance,
                                                 const CallContext& context);

// A result is sent to a temporary buffer if it is worth that, and all of them do not fit.
bool FitsInReply(double all_results_bytes, const Instance& instance);
bool IsWorthADetour(double result_bytes);
void Detour(Manifest& manifest, const ResultSlot& slot);

// Sends results that look too large for the reply to temporary buffers.
void DetourLargeResults(Manifest& manifest, const Instance& instance);
// The same for every result, after the server has refused the reply.
void DetourAllResults(Manifest& manifest);

// Throws unless `bytes` can be the elements of `matrix`. The server checks inline data in this way,
// but cannot know where an operand in a buffer was meant to end.
void CheckSize(const Matrix& matrix, const Bytes& bytes, std::string_view name);

}  // namespace gemmd::client
