// One tenant's programs: those that it has prepared, and the cache of those that have been decoded.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "gemmd/v1/prepared.pb.h"
#include "server/base/interrupt.h"
#include "server/base/limits.h"
#include "server/base/lru_cache.h"
#include "server/decode/arguments.h"
#include "server/decode/decoded.h"

namespace gemmd::server {

// Thread-safe.
class Programs {
 public:
  // What decoding needs from the rest of the server.
  struct Context {
    BufferStore& store;
    const Limits& limits;
    const Speeds& speeds;
    const std::string& instance_id;
    Interrupt interrupt;
  };

  // A request's program, and what the request brings to it. It points into the request.
  struct Bound {
    std::shared_ptr<const void>
        definition;  // Of a prepared program, which `arguments` points into.
    Arguments arguments;
    std::shared_ptr<const Decoded> decoded;

    // Without the new buffers.
    Bindings bindings() const;
  };

  // `tenant` outlives it.
  Programs(const Tenant& tenant, const Limits& limits)
      : tenant_(tenant),
        prepared_(limits.max_tenant_programs, limits.max_tenant_program_bytes),
        decoded_(limits.max_tenant_programs, limits.max_tenant_program_bytes) {}

  absl::Status Prepare(const Context& context, const v1::PrepareProgramRequest& request,
                       v1::PrepareProgramResponse& response);

  // Finds the buffers of a request that the device has to run, and its program: in the cache, or by
  // decoding it. `response` only gives the type of the response. After an error, `bound` still has
  // the buffers that were found.
  absl::Status Bind(const Context& context, Message& request, const Message& response,
                    Bound& bound);

  CacheUsage prepared_usage() const { return prepared_.usage(); }
  CacheUsage decoded_usage() const { return decoded_.usage(); }

 private:
  struct Definition {
    v1::PrepareProgramRequest request;
    std::vector<Mention> buffers;  // One for each id and name.
  };

  const Tenant& tenant_;
  LruCache<const Definition> prepared_;  // By handle.
  // A key says what the request's buffers are like, but a program holds none of them. So a buffer
  // that is deleted, replaced or sealed needs nothing to be dropped here.
  LruCache<const Decoded> decoded_;
};

}  // namespace gemmd::server
