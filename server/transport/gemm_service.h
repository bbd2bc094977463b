// The handlers of GemmService.
#pragma once

#include <memory>

#include <grpcpp/impl/service_type.h>

#include "server/calls/services.h"
#include "server/transport/authenticator.h"
#include "server/transport/program_stream.h"

namespace gemmd::server {

// The arguments outlive it.
std::unique_ptr<grpc::Service> NewGemmService(Services& services, Authenticator& authenticator,
                                              ProgramStreams& streams);

}  // namespace gemmd::server
