// Calls that their caller waits for.
#pragma once

#include "client/cpp/calls/work.h"
#include "client/cpp/replicas/router.h"

namespace gemmd::client {

// Runs `work`, which uses no shared memory, as a unary call with retries. Throws Error.
ProgramResult RunBlocking(Router& router, Work& work, const CallContext& context);
// One attempt at the same.
ProgramResult RunOnce(Instance& instance, Work& work, const CallContext& context);

}  // namespace gemmd::client
