// HTTP/2 and TCP settings for both ends of a gemmd connection.
#pragma once

#include <utility>

#include <grpc/impl/channel_arg_names.h>

namespace gemmd::wire {

// gRPC's defaults suit small messages: 16 KiB frames, and windows that start at 64 KiB and must be
// probed upwards. These let a chunk of a few MiB leave in one write and arrive in few reads.
inline constexpr std::pair<const char*, int> kTransportArguments[] = {
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 8 << 20},
    {GRPC_ARG_HTTP2_WRITE_BUFFER_SIZE, 4 << 20}, {GRPC_ARG_TCP_READ_CHUNK_SIZE, 1 << 20},
    {GRPC_ARG_TCP_MAX_READ_CHUNK_SIZE, 4 << 20},
};

}  // namespace gemmd::wire
