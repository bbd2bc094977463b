// How the client turns down an argument without asking a server.
#pragma once

#include <string>

#include "gemmd/error.h"

namespace gemmd {

[[noreturn]] inline void Refuse(const std::string& message) {
  throw Error(ErrorCode::kInvalidArgument, message, ErrorReason::kInvalidField);
}

}  // namespace gemmd
