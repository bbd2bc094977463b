// Reading buffers by id or by name. See Client for each call; all of them block and throw Error.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "client/cpp/replicas/instance.h"

namespace gemmd::client {

Buffer LookUp(Instance& instance, const BufferRef& buffer, Deadline deadline);
// Chunks go by id, so that they all meet one version of a named buffer.
std::string IdOf(Instance& instance, const BufferRef& buffer, Deadline deadline);

// These two start again if a name is given to another buffer while they read it.
Matrix Fetch(Instance& instance, const Matrix& matrix, const CallContext& context);
void Read(Instance& instance, const BufferRef& from, std::span<std::byte> memory,
          const CallContext& context);

}  // namespace gemmd::client
