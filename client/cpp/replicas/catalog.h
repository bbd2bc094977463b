// Publishing, deleting and listing buffers, over all replicas. See Client for each.
#pragma once

#include <string>
#include <vector>

#include "client/cpp/replicas/router.h"

namespace gemmd::client {

std::vector<Buffer> Publish(Router& router, const std::vector<Publication>& buffers,
                            Deadline deadline);
void DeleteBuffer(Router& router, const BufferRef& buffer, Deadline deadline);
std::vector<Buffer> ListBuffers(Router& router, const std::string& name_prefix, Deadline deadline);
Tenants ListTenants(Router& router, Deadline deadline);

}  // namespace gemmd::client
