// Ends a call that never gets as far as a tenant.
#pragma once

#include <absl/log/log.h>
#include <absl/status/status.h>
#include <grpcpp/server_context.h>

#include "server/metrics/metrics.h"
#include "server/transport/grpc_wire.h"

namespace gemmd::server {

// A reactor of either kind, which deletes itself.
template <typename Reactor>
class Refusal final : public Reactor {
 public:
  Refusal(const grpc::ServerContextBase& context, const absl::Status& why, RpcMetrics& metrics) {
    LOG(WARNING) << "refused a call from " << context.peer() << ": " << why.message();
    metrics.Record(why.code(), absl::ZeroDuration(), /*calls=*/1);
    this->Finish(ToGrpc(why));
  }

  void OnDone() override { delete this; }
};

}  // namespace gemmd::server
