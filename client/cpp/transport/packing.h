// Turns the submissions that wait for a stream into one message.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "client/cpp/transport/stream.h"

namespace gemmd::client {

inline constexpr int64_t kMostCallsInPack = 65'536;

// The tags of `submissions` count up by one. With `packs`, prepared calls in a row that have one
// form become one entry. `message` must be on an arena, because it borrows the ordinary programs.
void Pack(std::span<const std::shared_ptr<Submission>> submissions, bool packs,
          v1::ExecuteStreamRequest& message);

}  // namespace gemmd::client
