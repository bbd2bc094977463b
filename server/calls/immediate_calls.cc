#include "server/calls/immediate_calls.h"

#include <algorithm>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

constexpr size_t kLongestName = 255;
constexpr int kLargestPage = 1000;
// Beyond any buffer, and safe to add to.
constexpr int64_t kFarthestOffset = int64_t{1} << 56;

void Describe(const BufferInfo& info, v1::Buffer& buffer) {
  const BufferSpec& spec = *info.spec;
  buffer.set_id(spec.id);
  buffer.set_name(info.name);
  buffer.set_writable(info.writable);
  buffer.set_bytes(spec.bytes);
  buffer.set_shared_memory(info.memory->on_host());
  buffer.set_preloaded(spec.tenant == kPreloaded);
  if (info.name.empty()) SetDuration(spec.lease, *buffer.mutable_lease());
  if (!spec.description) return;
  DescribeResident(*spec.description, spec.id, *buffer.mutable_matrix());
  DescribePacking(spec.packing.get(), *buffer.mutable_matrix());
}

// Reads a description into `spec`, and checks or sets its size.
absl::Status ReadDescription(const v1::Matrix& description, const Field& field, BufferSpec& spec) {
  int64_t least = 0;  // To the last element.
  int64_t whole = 0;  // With the padding after it.
  auto place = [&](const v1::Matrix& matrix, const Defaults& defaults,
                   const Field& at) -> absl::StatusOr<View> {
    const bool is_part = &matrix != &description;
    if (!matrix.data().empty() || HasNumbers(matrix) || !matrix.value().empty() ||
        matrix.has_window() || matrix.has_view() ||
        (is_part ? matrix.has_scales() || !KeyOf(matrix.buffer()).text.empty()
                 : matrix.has_buffer())) {
      return Invalid(at,
                     "has a source, a window or a view; a description has only types, shapes, "
                     "strides and the offsets of its scales");
    }
    ABSL_ASSIGN_OR_RETURN(const Stored declared, DeclaredLayout(matrix, defaults, at));
    if (is_part && declared.packing)
      return Invalid(at / "order",
                     "is interleaved or CuTe, which only a description's elements can be");
    if (!is_part) spec.packing = declared.packing;
    const Layout& layout = declared.elements;
    const int64_t offset =
        matrix.has_buffer() ? matrix.buffer().offset() : RoundUp(whole, kPartAlignment);
    if (offset < least || offset > kFarthestOffset || offset % BytesOf(layout.type, 1) != 0) {
      return Invalid(at / "buffer" / "offset", "is ", offset,
                     "; it must be a multiple of the element size, and at least ", least,
                     " to clear what comes before it");
    }
    least = offset + layout.SpanBytes();
    whole = offset + BytesOf(layout.type, StoredElements(layout));
    return View{layout, 0, offset};
  };
  if (description.type() == 0) return Invalid(field / "type", "is unset; it is required");
  ABSL_ASSIGN_OR_RETURN(const View elements, place(description, {}, field));
  spec.description = {elements};
  if (description.has_scales()) {
    const View shape = Logical({{elements}, spec.packing}).elements;
    ABSL_ASSIGN_OR_RETURN(spec.description, ReadScaled(shape, description.scales(), field, place));
    spec.description->elements = elements;
  }
  if (spec.bytes == 0) spec.bytes = whole;
  if (spec.bytes < least)
    return Invalid(Field() / "bytes", "is ", spec.bytes, ", but the description needs ", least);
  return absl::OkStatus();
}

absl::Status CheckListLength(int entries, const Limits& limits, const char* field) {
  if (entries <= limits.max_list_entries) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, field, " has ", entries, " entries, but a request may have ",
               limits.max_list_entries, " (max_list_entries); split it");
}

}  // namespace

absl::Status Serve(Services& services, const Account& caller,
                   const v1::CreateBufferRequest& request, v1::CreateBufferResponse& response) {
  const Field field;
  BufferSpec spec = {
      .id = services.store.NewId(), .tenant = caller.tenant, .bytes = request.bytes()};
  if (spec.bytes < 0) return Invalid(field / "bytes", "is ", spec.bytes, "; it cannot be negative");
  ABSL_ASSIGN_OR_RETURN(
      spec.lease, ReadLease(request.has_lease() ? &request.lease() : nullptr, field / "lease"));
  if (request.has_description()) {
    ABSL_RETURN_IF_ERROR(ReadDescription(request.description(), field / "description", spec));
  }

  if (!request.shared_memory()) {
    const auto buffer =
        services.store.Reserve(std::move(spec), /*shared=*/false,
                               [&](int64_t bytes) { return services.backend.Allocate(bytes); });
    if (!buffer.ok()) return About(field / "bytes", buffer.status());
    services.store.Add(*buffer);
    Describe(*buffer, *response.mutable_buffer());
    return absl::OkStatus();
  }
  if (services.shared_memory == nullptr) {
    return Error(Reason::kFeatureDisabled,
                 "shared_memory is set, but the server was started without --shared_memory");
  }
  if (spec.bytes == 0) return Invalid(field / "bytes", "is 0; shared memory cannot be empty");
  const auto region = services.shared_memory->Create(std::move(spec));
  if (!region.ok()) return About(field / "bytes", region.status());
  Describe(region->buffer, *response.mutable_buffer());
  response.mutable_handover()->set_socket(services.shared_memory->socket_name());
  response.mutable_handover()->set_ticket(region->ticket);
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller,
                   const v1::PublishBuffersRequest& request, v1::PublishBuffersResponse& response) {
  ABSL_RETURN_IF_ERROR(CheckListLength(request.buffers_size(), services.limits, "buffers"));
  const Field list = Field() / "buffers";
  std::vector<BufferStore::Publication> publications;
  absl::flat_hash_set<std::string_view> ids;
  absl::flat_hash_set<std::string_view> names;
  for (const v1::Publication& entry : request.buffers()) {
    const Field field = list[std::ssize(publications)];
    const std::string& name = entry.name();
    if (name.empty() || name.size() > kLongestName ||
        std::ranges::any_of(name, absl::ascii_iscntrl)) {
      return Invalid(field / "name", "is ", Quoted(name),
                     "; it must have 1 to 255 bytes and no control characters");
    }
    if (!names.insert(name).second)
      return Invalid(field / "name", "is ", Quoted(name), ", as an earlier entry's is");
    if (!ids.insert(entry.id()).second)
      return Invalid(field / "id", "is ", Quoted(entry.id()), ", as an earlier entry's is");
    publications.push_back({entry.id(), name, entry.writable(), entry.if_absent()});
  }
  size_t culprit = 0;
  const auto published = services.store.Publish(caller.tenant, publications, &culprit);
  if (!published.ok()) return About(list[static_cast<int64_t>(culprit)] / "id", published.status());
  for (const BufferInfo& buffer : *published) Describe(buffer, *response.add_buffers());
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller,
                   const v1::RenewBuffersRequest& request, v1::RenewBuffersResponse& response) {
  ABSL_RETURN_IF_ERROR(CheckListLength(request.ids_size(), services.limits, "ids"));
  const BufferStore::Snapshot snapshot(services.store);
  for (const std::string& id : request.ids()) {
    if (!snapshot.Take(caller.tenant, {id})) response.add_missing_ids(id);
  }
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller, const v1::GetBufferRequest& request,
                   v1::GetBufferResponse& response) {
  const auto buffer =
      BufferStore::Snapshot(services.store).Find(caller.tenant, KeyOf(request.buffer()));
  if (buffer.ok()) Describe(*buffer, *response.mutable_buffer());
  return About(Field() / "buffer", buffer.status());
}

absl::Status Serve(Services& services, const Account& caller, const v1::ListBuffersRequest& request,
                   v1::ListBuffersResponse& response) {
  if (request.page_size() < 0)
    return Invalid(Field() / "page_size", "is ", request.page_size(), "; it cannot be negative");
  uint64_t from = 0;
  if (!request.page_token().empty() && !absl::SimpleAtoi(request.page_token(), &from)) {
    return Invalid(Field() / "page_token", "is ", Quoted(request.page_token()),
                   ", which no response gave");
  }
  const int most =
      request.page_size() == 0 ? kLargestPage : std::min(request.page_size(), kLargestPage);
  const BufferStore::Page page =
      services.store.List(caller.tenant, request.name_prefix(), from, most);
  for (const BufferInfo& buffer : page.buffers) Describe(buffer, *response.add_buffers());
  if (page.next) response.set_next_page_token(absl::StrCat(*page.next));
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller,
                   const v1::DeleteBufferRequest& request, v1::DeleteBufferResponse&) {
  return About(Field() / "buffer", services.store.Delete(caller.tenant, KeyOf(request.buffer())));
}

absl::Status Serve(Services& services, const Account& caller,
                   const v1::DeleteBuffersRequest& request, v1::DeleteBuffersResponse& response) {
  ABSL_RETURN_IF_ERROR(CheckListLength(request.ids_size(), services.limits, "ids"));
  for (const std::string& id : request.ids()) {
    if (!services.store.Delete(caller.tenant, {id}).ok()) response.add_missing_ids(id);
  }
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account&, const v1::GetMxfp8ScalesSizeRequest& request,
                   v1::GetMxfp8ScalesSizeResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const int64_t bytes, Mxfp8ScalesSize(request, services.limits));
  response.set_bytes(bytes);
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller, const v1::GetServerInfoRequest&,
                   v1::GetServerInfoResponse& response) {
  const DeviceInfo& device = services.backend.info();
  response.set_version(GEMMD_VERSION);
  response.set_instance_id(services.instance_id);
  response.set_direct_address(services.direct_address);
  response.set_backend(device.backend);
  response.set_device(device.name);
  response.set_compute_capability(device.compute_capability);
  response.set_memory_bytes(device.memory_bytes);
  response.set_resident_bytes(services.store.resident_bytes().used());
  response.set_lanes(services.lanes);
  response.set_tenant(caller.tenant);
  response.set_blas_library(device.blas_library);

  const Limits& from = services.limits;
  v1::Limits& to = *response.mutable_limits();
  to.set_max_message_bytes(from.max_message_bytes);
  to.set_max_list_entries(from.max_list_entries);
  to.set_max_ops(from.max_ops);
  SetDuration(from.max_run_time, *to.mutable_max_run_time());
  to.set_max_queued_requests(from.max_queued_requests);
  to.set_max_queued_bytes(from.max_queued_bytes);
  to.set_max_resident_bytes(from.max_resident_bytes);
  to.set_max_shared_bytes(from.max_shared_bytes);
  to.set_max_buffers(from.max_buffers);
  to.set_stream_window_bytes(from.stream_window_bytes);
  to.set_request_id_window(from.request_id_window);
  to.set_max_tenant_resident_bytes(from.max_tenant_resident_bytes);
  to.set_max_tenant_shared_bytes(from.max_tenant_shared_bytes);
  to.set_max_tenant_buffers(from.max_tenant_buffers);
  to.set_max_connections(from.max_connections);
  to.set_max_connection_calls(from.max_connection_calls);
  to.set_max_transport_bytes(from.max_transport_bytes);
  to.set_max_tenant_programs(from.max_tenant_programs);
  to.set_max_tenant_program_bytes(from.max_tenant_program_bytes);
  to.set_max_tenant_graphs(from.max_tenant_graphs);
  to.set_max_tenant_graph_bytes(from.max_tenant_graph_bytes);
  if (from.max_connection_age > absl::ZeroDuration()) {
    SetDuration(from.max_connection_age, *to.mutable_max_connection_age());
  }
  return absl::OkStatus();
}

absl::Status Serve(Services& services, const Account& caller, const v1::ListTenantsRequest&,
                   v1::ListTenantsResponse& response) {
  if (!caller.is_operator) {
    return Error(Reason::kNotAnOperator, "the tenant ", Quoted(caller.tenant),
                 " is not one of the server's --operators");
  }
  services.accounts.ForEach([&](const Account& account) {
    const BufferStore::Amounts held = services.store.HeldBy(account.tenant);
    const int64_t requests = services.scheduler.JobsOf(account.tenant);
    const int64_t queued_bytes = account.queued_bytes.used();
    if (held.buffers == 0 && requests == 0 && queued_bytes == 0) return;
    v1::TenantUsage& usage = *response.add_tenants();
    usage.set_name(account.tenant);
    usage.set_buffers(held.buffers);
    usage.set_resident_bytes(held.resident_bytes);
    usage.set_shared_bytes(held.shared_bytes);
    usage.set_queued_requests(requests);
    usage.set_queued_bytes(queued_bytes);
  });
  const BufferStore::Amounts preloaded = services.store.HeldBy(kPreloaded);
  response.set_preloaded_buffers(preloaded.buffers);
  response.set_preloaded_bytes(preloaded.resident_bytes);
  return absl::OkStatus();
}

}  // namespace gemmd::server
