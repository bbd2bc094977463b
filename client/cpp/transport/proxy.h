// Whether an address is dialed through the HTTP proxy that the environment names.
#pragma once

#include <string>

#include "client/cpp/transport/addresses.h"

namespace gemmd::client {

// The environment variable whose proxy leads to `target`, or nothing if it is dialed directly. The
// rules are gRPC's, except that this host and the addresses that a name resolved to are direct.
std::string ProxyVariableFor(const Target& target);

}  // namespace gemmd::client
