// info and tenants.
#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/text.h"

namespace gemmd::cli {

void Info(Session& session) {
  const ServerInfo info = session.client().GetServerInfo(session.call_options());
  const ServerLimits& limits = info.limits;
  const Json json = {
      {"version", info.version},
      {"instance_id", info.instance_id},
      {"direct_address", info.direct_address},
      {"tenant", info.tenant},
      {"backend", info.backend},
      {"device", info.device},
      {"compute_capability", info.compute_capability},
      {"blas_library", info.blas_library},
      {"memory_bytes", info.memory_bytes},
      {"resident_bytes", info.resident_bytes},
      {"lanes", info.lanes},
      {"limits",
       {{"max_message_bytes", limits.max_message_bytes},
        {"max_list_entries", limits.max_list_entries},
        {"max_ops", limits.max_ops},
        {"max_run_time_seconds", std::chrono::duration<double>(limits.max_run_time).count()},
        {"max_queued_requests", limits.max_queued_requests},
        {"max_queued_bytes", limits.max_queued_bytes},
        {"max_resident_bytes", limits.max_resident_bytes},
        {"max_shared_bytes", limits.max_shared_bytes},
        {"max_buffers", limits.max_buffers},
        {"stream_window_bytes", limits.stream_window_bytes},
        {"request_id_window", limits.request_id_window},
        {"max_tenant_resident_bytes", limits.max_tenant_resident_bytes},
        {"max_tenant_shared_bytes", limits.max_tenant_shared_bytes},
        {"max_tenant_buffers", limits.max_tenant_buffers},
        {"max_connections", limits.max_connections},
        {"max_connection_calls", limits.max_connection_calls},
        {"max_transport_bytes", limits.max_transport_bytes},
        {"max_connection_age_seconds",
         std::chrono::duration<double>(limits.max_connection_age).count()},
        {"max_tenant_programs", limits.max_tenant_programs},
        {"max_tenant_program_bytes", limits.max_tenant_program_bytes},
        {"max_tenant_graphs", limits.max_tenant_graphs},
        {"max_tenant_graph_bytes", limits.max_tenant_graph_bytes}}}};
  if (session.json) return Print(json);

  Table table;
  const Json flat = json.flatten();
  for (const auto& [path, value] : flat.items()) {
    const std::string name = path.substr(path.rfind('/') + 1);
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (name.ends_with("_bytes")) text = Size(value);
    if (!text.empty()) table.push_back({name, text});
  }
  Print(table);
}

void ListTenants(Session& session) {
  const Tenants all = session.client().ListTenants(session.call_options());
  Json tenants = Json::array();
  Table table = {{"TENANT", "BUFFERS", "RESIDENT", "SHARED", "QUEUED", "QUEUED SIZE"}};
  for (const TenantUsage& tenant : all.tenants) {
    tenants.push_back({{"name", tenant.name},
                       {"buffers", tenant.buffers},
                       {"resident_bytes", tenant.resident_bytes},
                       {"shared_bytes", tenant.shared_bytes},
                       {"queued_requests", tenant.queued_requests},
                       {"queued_bytes", tenant.queued_bytes}});
    table.push_back({tenant.name, std::to_string(tenant.buffers), Size(tenant.resident_bytes),
                     Size(tenant.shared_bytes), std::to_string(tenant.queued_requests),
                     Size(tenant.queued_bytes)});
  }
  if (session.json) {
    return Print(Json{{"tenants", tenants},
                      {"preloaded_buffers", all.preloaded_buffers},
                      {"preloaded_bytes", all.preloaded_bytes}});
  }
  if (all.preloaded_buffers > 0) {
    table.push_back({"(preloaded)", std::to_string(all.preloaded_buffers),
                     Size(all.preloaded_bytes), "-", "-", "-"});
  }
  Print(table);
}

}  // namespace gemmd::cli
