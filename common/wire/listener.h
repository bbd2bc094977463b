// Listening sockets for gRPC's server.
#pragma once

#include <chrono>
#include <memory>

#include "common/wire/socket.h"

namespace gemmd::wire {

// The arguments are those of EventEngine::CreateListener, and the `spin` of its connections.
std::unique_ptr<engine::EventEngine::Listener> NewListener(
    engine::EventEngine::Listener::AcceptCallback on_accept, Socket::Callback on_shutdown,
    std::unique_ptr<engine::MemoryAllocatorFactory> memory, std::chrono::nanoseconds spin);

}  // namespace gemmd::wire
