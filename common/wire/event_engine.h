// gRPC's input and output, done so that a call can stay on one thread. attendant.h says why.
#pragma once

#include <chrono>
#include <memory>

#include <grpc/event_engine/event_engine.h>

namespace gemmd::wire {

// It has sockets of its own, and leaves timers, names and all other work to `stock`. A thread that
// has answered a lone call goes on polling its connection for `spin`.
std::shared_ptr<grpc_event_engine::experimental::EventEngine> NewEventEngine(
    std::shared_ptr<grpc_event_engine::experimental::EventEngine> stock,
    std::chrono::nanoseconds spin);

}  // namespace gemmd::wire
