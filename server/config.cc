#include "server/config.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdint>
#include <limits>

#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "server/base/errors.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "Where to serve gRPC: HOST:PORT or unix:PATH");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "Where to serve /metrics, /healthz and /readyz: HOST:PORT");
ABSL_FLAG(std::string, advertise_address, "",
          "Where clients can reach this very instance, past any load balancer");
ABSL_FLAG(std::string, backend, "auto", "cuda, cpu, or auto to take the GPU when there is one");
ABSL_FLAG(int, device, 0, "Which GPU to use");
ABSL_FLAG(int, lanes, 4,
          "Batches that can run at once; with two or more, one is kept for short jobs");
ABSL_FLAG(absl::Duration, max_batch_delay, absl::ZeroDuration(),
          "How long a request is held so that others can join its batch");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(20),
          "How long accepted calls may take to finish after SIGTERM");
ABSL_FLAG(bool, shared_memory, false, "Let clients on this host map pinned buffers");
ABSL_FLAG(std::string, preload, "",
          "A folder of .safetensors files whose tensors every tenant can use by name");
ABSL_FLAG(absl::Duration, hang_timeout, absl::Minutes(1),
          "How long a lane may make no progress before the server gives up on the GPU and exits");
ABSL_FLAG(absl::Duration, keepalive_interval, absl::Minutes(1),
          "How long a connection may be silent before the server pings it");
ABSL_FLAG(std::string, log_format, "text", "text or json");

ABSL_FLAG(std::string, tls_cert, "", "The server's certificate chain, as PEM; turns TLS on");
ABSL_FLAG(std::string, tls_key, "", "The private key of --tls_cert, as PEM");
ABSL_FLAG(std::string, tls_client_ca, "",
          "Requires client certificates from these authorities, as PEM; each names a tenant");
ABSL_FLAG(std::string, tokens_file, "", "Lines of TENANT TOKEN; turns bearer tokens on");
ABSL_FLAG(std::vector<std::string>, operators, {},
          "The tenants that may list who holds memory, separated by commas");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Listen beyond loopback without --tokens_file or --tls_client_ca");

ABSL_FLAG(int64_t, max_message_bytes, 256 << 20, "The size of a request, and of its reply");
ABSL_FLAG(int64_t, max_list_entries, 262144, "The list entries of one request");
ABSL_FLAG(int64_t, max_ops, 1024, "The ops of one program");
ABSL_FLAG(absl::Duration, max_run_time, absl::Minutes(2), "The estimated run time of one request");
ABSL_FLAG(int64_t, max_queued_requests, 65536, "The requests that are admitted and unfinished");
ABSL_FLAG(int64_t, max_queued_bytes, int64_t{2} << 30,
          "The host memory held by inline operands and unsent replies");
ABSL_FLAG(int64_t, max_resident_bytes, 0,
          "The size of all resident buffers; 0 for 90% of a GPU's memory or half of the host's");
ABSL_FLAG(int64_t, max_shared_bytes, int64_t{4} << 30, "The size of all shared-memory buffers");
ABSL_FLAG(int64_t, max_buffers, 262144, "The number of buffers");
ABSL_FLAG(int64_t, stream_window_bytes, 64 << 20,
          "The operands and results that one stream may have outstanding");
ABSL_FLAG(int64_t, request_id_window, 65536,
          "How many of each tenant's latest request ids are remembered");
ABSL_FLAG(int64_t, max_tenant_resident_bytes, 0,
          "The size of one tenant's resident buffers; 0 for --max_resident_bytes");
ABSL_FLAG(int64_t, max_tenant_shared_bytes, 0,
          "The size of one tenant's shared-memory buffers; 0 for --max_shared_bytes");
ABSL_FLAG(int64_t, max_tenant_buffers, 0,
          "The number of one tenant's buffers; 0 for --max_buffers");
ABSL_FLAG(int64_t, max_tenant_programs, 4096,
          "The number of one tenant's prepared programs, and again of its compiled ones");
ABSL_FLAG(int64_t, max_tenant_program_bytes, 256 << 20,
          "The host memory of one tenant's prepared programs, and again of its compiled ones");
ABSL_FLAG(int64_t, max_tenant_graphs, 1024,
          "The number of one tenant's CUDA graphs; 0 turns graphs off");
ABSL_FLAG(int64_t, max_tenant_graph_bytes, 256 << 20,
          "The estimated memory of one tenant's CUDA graphs");
ABSL_FLAG(int64_t, max_connections, 4096, "The open connections");
ABSL_FLAG(int64_t, max_connection_calls, 1024, "The calls in progress on one connection");
ABSL_FLAG(
    int64_t, max_transport_bytes, 0,
    "The host memory that gRPC holds; 0 for --max_queued_bytes and room for four more messages");
ABSL_FLAG(
    absl::Duration, max_connection_age, absl::ZeroDuration(),
    "How long a connection or a stream lasts before its client must make another; 0 for ever");

namespace gemmd::server {
namespace {

// Reads flags, and remembers the first that is out of its range.
class FlagReader {
 public:
  template <typename T>
  T Within(const absl::Flag<T>& flag, std::type_identity_t<T> least, std::type_identity_t<T> most) {
    const T value = absl::GetFlag(flag);
    if (value < least || value > most) {
      status_.Update(absl::InvalidArgumentError(
          absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name(), " is ", value,
                       "; it must be from ", least, " to ", most)));
    }
    return value;
  }
  int64_t Count(const absl::Flag<int64_t>& flag, int64_t least = 1) {
    return Within(flag, least, int64_t{1} << 24);
  }
  int64_t Bytes(const absl::Flag<int64_t>& flag, int64_t least = 1) {
    return Within(flag, least, int64_t{1} << 48);
  }

  std::string OneOf(const absl::Flag<std::string>& flag,
                    std::initializer_list<std::string_view> choices) {
    std::string value = absl::GetFlag(flag);
    if (std::ranges::find(choices, value) == choices.end()) {
      status_.Update(absl::InvalidArgumentError(
          absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name(), " is ", Quoted(value),
                       "; it must be one of ", absl::StrJoin(choices, ", "))));
    }
    return value;
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

absl::Status CheckAccess(const Endpoint& endpoint) {
  if (endpoint.tls_cert.empty() != endpoint.tls_key.empty()) {
    return absl::InvalidArgumentError("--tls_cert and --tls_key must be given together");
  }
  if (!endpoint.tls_client_ca.empty() && endpoint.tls_cert.empty()) {
    return absl::InvalidArgumentError("--tls_client_ca needs --tls_cert and --tls_key");
  }
  if (endpoint.authenticates()) return absl::OkStatus();
  if (!absl::GetFlag(FLAGS_operators).empty()) {
    return absl::InvalidArgumentError("--operators needs --tokens_file or --tls_client_ca");
  }
  if (IsLocal(endpoint.listen) || absl::GetFlag(FLAGS_allow_unauthenticated))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("--listen is ", Quoted(endpoint.listen),
                   ", where anyone on the network could use the GPU and read every buffer; give "
                   "--tokens_file or "
                   "--tls_client_ca, or accept that with --allow_unauthenticated"));
}

}  // namespace

bool IsLocal(std::string_view listen) {
  if (listen.starts_with("unix:") || listen.starts_with("unix-abstract:")) return true;
  const std::string host(
      absl::StripSuffix(absl::StripPrefix(listen.substr(0, listen.rfind(':')), "["), "]"));
  in_addr v4 = {};
  in6_addr v6 = {};
  return host == "localhost" ||
         (inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET) ||
         (inet_pton(AF_INET6, host.c_str(), &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6));
}

Limits LimitsFor(const Config& config, int64_t buffer_bytes) {
  Limits limits = config.limits;
  if (limits.max_resident_bytes == 0) limits.max_resident_bytes = buffer_bytes;
  if (limits.max_transport_bytes == 0) {
    limits.max_transport_bytes =
        limits.max_queued_bytes + std::max(4 * limits.max_message_bytes, int64_t{1} << 30);
  }
  auto part_of = [](int64_t whole, int64_t& part) {
    part = part == 0 ? whole : std::min(part, whole);
  };
  part_of(limits.max_resident_bytes, limits.max_tenant_resident_bytes);
  part_of(limits.max_shared_bytes, limits.max_tenant_shared_bytes);
  part_of(limits.max_buffers, limits.max_tenant_buffers);
  return limits;
}

absl::StatusOr<Config> ReadConfig(int argc, char** argv) {
  absl::SetProgramUsageMessage("lends a GPU to other programs over gRPC");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](std::string_view file) { return file.ends_with("config.cc"); },
       .version_string = [] { return "gemmd " GEMMD_VERSION "\n"; },
       .normalize_filename =
           [](std::string_view file) { return std::string(file.substr(file.rfind('/') + 1)); }});
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument ", Quoted(rest[1]), "; see --help"));
  }

  FlagReader flags;
  Config config = {
      .endpoint = {.listen = absl::GetFlag(FLAGS_listen),
                   .keepalive_interval =
                       flags.Within(FLAGS_keepalive_interval, absl::Seconds(1), absl::Hours(24)),
                   .tls_cert = absl::GetFlag(FLAGS_tls_cert),
                   .tls_key = absl::GetFlag(FLAGS_tls_key),
                   .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                   .tokens_file = absl::GetFlag(FLAGS_tokens_file)},
      .operators = absl::GetFlag(FLAGS_operators),
      .metrics_listen = absl::GetFlag(FLAGS_metrics_listen),
      .advertise_address = absl::GetFlag(FLAGS_advertise_address),
      .backend = flags.OneOf(FLAGS_backend, {"auto", "cuda", "cpu"}),
      .device = flags.Within(FLAGS_device, 0, 1023),
      .lanes = flags.Within(FLAGS_lanes, 1, 64),
      .max_batch_delay = flags.Within(FLAGS_max_batch_delay, absl::ZeroDuration(), absl::Hours(1)),
      .drain_timeout = flags.Within(FLAGS_drain_timeout, absl::ZeroDuration(), absl::Hours(24)),
      .hang_timeout = flags.Within(FLAGS_hang_timeout, absl::Milliseconds(100), absl::Hours(24)),
      .preload = absl::GetFlag(FLAGS_preload),
      .log_format = flags.OneOf(FLAGS_log_format, {"text", "json"}) == "json" ? LogFormat::kJson
                                                                              : LogFormat::kText,
      .limits = {
          .max_message_bytes =
              flags.Within(FLAGS_max_message_bytes, 1024, std::numeric_limits<int32_t>::max()),
          .max_list_entries = flags.Count(FLAGS_max_list_entries),
          .max_ops = flags.Count(FLAGS_max_ops),
          .max_run_time = flags.Within(FLAGS_max_run_time, absl::Nanoseconds(1), absl::Hours(24)),
          .max_queued_requests = flags.Count(FLAGS_max_queued_requests),
          .max_queued_bytes = flags.Bytes(FLAGS_max_queued_bytes),
          .max_resident_bytes = flags.Bytes(FLAGS_max_resident_bytes, 0),
          .max_shared_bytes =
              absl::GetFlag(FLAGS_shared_memory) ? flags.Bytes(FLAGS_max_shared_bytes) : 0,
          .max_buffers = flags.Count(FLAGS_max_buffers),
          .stream_window_bytes = flags.Bytes(FLAGS_stream_window_bytes),
          .request_id_window = flags.Count(FLAGS_request_id_window),
          .max_tenant_resident_bytes = flags.Bytes(FLAGS_max_tenant_resident_bytes, 0),
          .max_tenant_shared_bytes = flags.Bytes(FLAGS_max_tenant_shared_bytes, 0),
          .max_tenant_buffers = flags.Count(FLAGS_max_tenant_buffers, 0),
          .max_connections = flags.Count(FLAGS_max_connections),
          .max_connection_calls = flags.Count(FLAGS_max_connection_calls),
          .max_transport_bytes = flags.Bytes(FLAGS_max_transport_bytes, 0),
          .max_connection_age =
              flags.Within(FLAGS_max_connection_age, absl::ZeroDuration(), absl::Hours(24 * 7)),
          .max_tenant_programs = flags.Count(FLAGS_max_tenant_programs),
          .max_tenant_program_bytes = flags.Bytes(FLAGS_max_tenant_program_bytes),
          .max_tenant_graphs = flags.Count(FLAGS_max_tenant_graphs, 0),
          .max_tenant_graph_bytes = flags.Bytes(FLAGS_max_tenant_graph_bytes)}};
  ABSL_RETURN_IF_ERROR(flags.status());
  ABSL_RETURN_IF_ERROR(CheckAccess(config.endpoint));
  if (!config.endpoint.authenticates()) config.operators = {kDefaultTenant};
  return config;
}

}  // namespace gemmd::server
