#include "client/cpp/replicas/catalog.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "client/cpp/wire/decode.h"

namespace gemmd::client {
namespace {

struct Copy {
  ReplicaPtr replica;
  std::string id;
};

// What has the name on each replica. Nothing is looked up if there is one replica.
std::vector<Copy> CopiesOf(Fleet& fleet, const std::string& name, Deadline deadline) {
  std::vector<Copy> copies;
  if (!fleet.several()) return copies;
  for (const ReplicaPtr& replica : fleet.Replicas(deadline)) {
    if (const auto found = Router::LookUp(*replica, name, deadline))
      copies.push_back({replica, found->ref.id});
  }
  return copies;
}

// Not repeated: by then a name might belong to a newer buffer.
void Delete(Replica& replica, const BufferRef& buffer, Deadline deadline) {
  v1::DeleteBufferRequest request;
  Encode(buffer, *request.mutable_buffer());
  replica.instance.control().Attempt<v1::DeleteBufferResponse>(request, deadline);
}

// More than one way may lead to a buffer's instance.
void ForgetLease(Fleet& fleet, const std::string& id) {
  for (const ReplicaPtr& replica : fleet.All()) replica->instance.leases().Forget(id);
}

std::string_view InstanceOf(std::string_view buffer_id) {
  return buffer_id.substr(0, buffer_id.find('-'));
}

}  // namespace

std::vector<Buffer> Publish(Router& router, const std::vector<Publication>& buffers,
                            Deadline deadline) {
  Fleet& fleet = router.fleet();
  v1::PublishBuffersRequest request;
  std::vector<Copy> replaced;  // Were they to stay, clients would disagree on a name's value.
  bool has_settings = false;
  for (const Publication& publication : buffers) {
    if (publication.if_absent && fleet.several()) {
      throw Error(
          ErrorCode::kFailedPrecondition,
          "if_absent needs a client of one server: on several replicas, each could give \"" +
              publication.name + "\" to another buffer");
    }
    has_settings = has_settings || publication.writable || publication.if_absent;
    v1::Publication& field = *request.add_buffers();
    field.set_id(publication.buffer.id);
    field.set_name(publication.name);
    field.set_writable(publication.writable);
    field.set_if_absent(publication.if_absent);
    for (Copy& copy : CopiesOf(fleet, publication.name, deadline)) {
      if (InstanceOf(copy.id) != InstanceOf(field.id())) replaced.push_back(std::move(copy));
    }
  }
  const Needs needs = buffers.empty() ? Needs() : Needs{.buffer_id = buffers.front().buffer.id};
  v1::PublishBuffersResponse response;
  bool sent = false;
  try {
    response = router.Run(needs, deadline, [&](Instance& instance) {
      if (has_settings) instance.RequireRelease02("writable or if_absent publications", deadline);
      sent = true;
      return instance.control().Attempt<v1::PublishBuffersResponse>(request, deadline);
    });
  } catch (const Error& error) {
    // Without an answer they may have their names, and deleting them would leave the names empty.
    if (sent && error.reason() == ErrorReason::kUnspecified) {
      for (const Publication& one : buffers) ForgetLease(fleet, one.buffer.id);
    }
    throw;
  }
  std::vector<Buffer> published;
  for (const v1::Buffer& one : response.buffers()) {
    // A buffer that found its name taken is not in the response, and keeps its lease.
    ForgetLease(fleet, one.id());
    const BufferRef& given = buffers.at(published.size()).buffer;
    if (one.writable() && given.hold && given.id == one.id())
      given.hold->set_writable_name(one.name());
    published.push_back(Decode(one, nullptr));
    if (fleet.several()) router.Remember(one.name(), fleet.Holder(one.id(), deadline));
  }
  for (const Copy& copy : replaced) {
    try {
      Delete(*copy.replica, {copy.id}, deadline);
    } catch (const Error&) {
      continue;  // It has gone already, or its replica has.
    }
  }
  return published;
}

void DeleteBuffer(Router& router, const BufferRef& buffer, Deadline deadline) {
  if (buffer.hold && buffer.hold->shared()) buffer.hold->Retire();
  std::vector<Copy> copies;
  if (buffer.id.empty()) copies = CopiesOf(router.fleet(), buffer.name, deadline);
  if (copies.empty())
    copies.push_back({router.Choose({.buffer_id = buffer.id}, deadline), buffer.id});
  for (const Copy& copy : copies) Delete(*copy.replica, buffer, deadline);
  ForgetLease(router.fleet(), buffer.id);
}

std::vector<Buffer> ListBuffers(Router& router, const std::string& name_prefix, Deadline deadline) {
  std::vector<Buffer> buffers;
  std::set<std::string> preloaded;
  for (const ReplicaPtr& replica : router.fleet().Replicas(deadline)) {
    v1::ListBuffersRequest request;
    request.set_name_prefix(name_prefix);
    do {
      const auto page =
          replica->instance.control().Call<v1::ListBuffersResponse>(request, deadline);
      for (const v1::Buffer& one : page.buffers()) {
        if (!one.preloaded() || preloaded.insert(one.name()).second) {
          buffers.push_back(Decode(one, nullptr));
        }
      }
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
  }
  std::ranges::stable_partition(buffers, std::not_fn(&Buffer::preloaded));
  return buffers;
}

Tenants ListTenants(Router& router, Deadline deadline) {
  Tenants total;
  std::map<std::string, TenantUsage> by_name;
  for (const ReplicaPtr& replica : router.fleet().Replicas(deadline)) {
    const auto response = replica->instance.control().Call<v1::ListTenantsResponse>(
        v1::ListTenantsRequest(), deadline);
    total.preloaded_buffers += response.preloaded_buffers();
    total.preloaded_bytes += response.preloaded_bytes();
    for (const v1::TenantUsage& tenant : response.tenants()) {
      TenantUsage& sums = by_name[tenant.name()];
      sums.name = tenant.name();
      sums.buffers += tenant.buffers();
      sums.resident_bytes += tenant.resident_bytes();
      sums.shared_bytes += tenant.shared_bytes();
      sums.queued_requests += tenant.queued_requests();
      sums.queued_bytes += tenant.queued_bytes();
    }
  }
  for (auto& [name, usage] : by_name) total.tenants.push_back(std::move(usage));
  return total;
}

}  // namespace gemmd::client
