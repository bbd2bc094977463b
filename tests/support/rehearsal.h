// Sends a test's calls the way that repeated ones go, so that one suite checks every path.
//
// GEMMD_TEST_REHEARSALS=N: each call is first made N times with zeros for its inline floats. It
// then finds its program in the cache and, from 9 on, its CUDA graph.
//
// GEMMD_TEST_PREPARED=1: each call runs as a prepared program, with its inline operands as inputs.
//
// Whatever a rehearsal writes is put back.
#pragma once

#include <optional>
#include <string>

#include "tests/support/client.h"

namespace gemmd::test {

// Makes the call and fills `response`, unless neither variable is set or the RPC runs no ops.
std::optional<Outcome> CallAfterRehearsing(const Client& client, const std::string& rpc,
                                           const google::protobuf::Message& request,
                                           google::protobuf::Message& response);

}  // namespace gemmd::test
