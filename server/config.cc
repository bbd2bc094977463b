#include "server/config.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdint>
#include <limits>

#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>
#include <absl/strings/strip.h>

#include "server/base/errors.h"
#include "server/flag_reader.h"

// Numbers, sizes and times are taken as text, so that FlagReader can say what form each must have.
ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "Where to serve gRPC: HOST:PORT or unix:PATH");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "Where to serve /metrics, /healthz and /readyz: HOST:PORT");
ABSL_FLAG(std::string, advertise_address, "",
          "Where clients can reach this very instance, past any load balancer");
ABSL_FLAG(std::string, backend, "auto", "cuda, cpu, or auto to take the GPU when there is one");
ABSL_FLAG(std::string, device, "0", "Which GPU to use");
ABSL_FLAG(std::string, lanes, "4",
          "Batches that can run at once; with two or more, one is kept for short jobs");
ABSL_FLAG(std::string, max_batch_delay, "0",
          "How long a request is held so that others can join its batch");
ABSL_FLAG(std::string, spin, "2ms",
          "How long an idle lane or connection polls for more work before it sleeps");
ABSL_FLAG(std::string, drain_timeout, "20s",
          "How long accepted calls may take to finish after SIGTERM");
ABSL_FLAG(bool, shared_memory, false, "Let clients on this host map pinned buffers");
ABSL_FLAG(std::string, preload, "",
          "A folder of .safetensors files whose tensors every tenant can use by name");
ABSL_FLAG(std::string, hang_timeout, "1m",
          "How long a lane may make no progress before the server gives up on the GPU and exits");
ABSL_FLAG(std::string, keepalive_interval, "1m",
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

ABSL_FLAG(std::string, max_message_bytes, "256MiB", "The size of a request, and of its reply");
ABSL_FLAG(std::string, max_list_entries, "262144", "The list entries of one request");
ABSL_FLAG(std::string, max_ops, "16384", "The ops of one program");
ABSL_FLAG(std::string, max_run_time, "2m", "The estimated run time of one request");
ABSL_FLAG(std::string, max_queued_requests, "65536",
          "The requests that are admitted and unfinished");
ABSL_FLAG(std::string, max_queued_bytes, "2GiB",
          "The host memory held by inline operands and unsent replies");
ABSL_FLAG(std::string, max_resident_bytes, "0",
          "The size of all resident buffers; 0 for 90% of a GPU's memory or half of the host's");
ABSL_FLAG(std::string, max_shared_bytes, "4GiB", "The size of all shared-memory buffers");
ABSL_FLAG(std::string, max_buffers, "262144", "The number of buffers");
ABSL_FLAG(std::string, stream_window_bytes, "64MiB",
          "The operands and results that one stream may have outstanding");
ABSL_FLAG(std::string, request_id_window, "65536",
          "How many of each tenant's latest request ids are remembered");
ABSL_FLAG(std::string, max_tenant_resident_bytes, "0",
          "The size of one tenant's resident buffers; 0 for --max_resident_bytes");
ABSL_FLAG(std::string, max_tenant_shared_bytes, "0",
          "The size of one tenant's shared-memory buffers; 0 for --max_shared_bytes");
ABSL_FLAG(std::string, max_tenant_buffers, "0",
          "The number of one tenant's buffers; 0 for --max_buffers");
ABSL_FLAG(std::string, max_tenant_programs, "4096",
          "The number of one tenant's prepared programs, and again of its compiled ones");
ABSL_FLAG(std::string, max_tenant_program_bytes, "256MiB",
          "The host memory of one tenant's prepared programs, and again of its compiled ones");
ABSL_FLAG(std::string, max_tenant_graphs, "1024",
          "The number of one tenant's CUDA graphs; 0 turns graphs off");
ABSL_FLAG(std::string, max_tenant_graph_bytes, "256MiB",
          "The estimated memory of one tenant's CUDA graphs");
ABSL_FLAG(std::string, max_connections, "4096", "The open connections");
ABSL_FLAG(std::string, max_connection_calls, "1024", "The calls in progress on one connection");
ABSL_FLAG(
    std::string, max_transport_bytes, "0",
    "The host memory that gRPC holds; 0 for --max_queued_bytes and room for four more messages");
ABSL_FLAG(
    std::string, max_connection_age, "0",
    "How long a connection or a stream lasts before its client must make another; 0 for ever");

namespace gemmd::server {
namespace {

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
  absl::SetProgramUsageMessage(
      "lends a GPU to other programs over gRPC.\nTimes have a unit, as in 200us or 20s. Sizes are "
      "bytes, or have a unit, as in 64MiB or 2GB.");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](std::string_view file) { return file.ends_with("config.cc"); },
       .version_string = [] { return "gemmd " GEMMD_VERSION "\n"; },
       .normalize_filename =
           [](std::string_view file) { return std::string(file.substr(file.rfind('/') + 1)); }});
  ABSL_RETURN_IF_ERROR(CheckSwitches({argv, argv + argc}));
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument ", Quoted(rest[1]), "; see --help"));
  }

  const bool shared_memory = absl::GetFlag(FLAGS_shared_memory);
  FlagReader flags;
  Config config = {
      .endpoint = {.listen = flags.GrpcAddress(FLAGS_listen),
                   .keepalive_interval =
                       flags.Time(FLAGS_keepalive_interval, absl::Seconds(1), absl::Hours(24)),
                   .spin = flags.Time(FLAGS_spin, absl::ZeroDuration(), absl::Seconds(1)),
                   .tls_cert = absl::GetFlag(FLAGS_tls_cert),
                   .tls_key = absl::GetFlag(FLAGS_tls_key),
                   .tls_client_ca = absl::GetFlag(FLAGS_tls_client_ca),
                   .tokens_file = absl::GetFlag(FLAGS_tokens_file)},
      .operators = absl::GetFlag(FLAGS_operators),
      .metrics_listen = flags.TcpAddress(FLAGS_metrics_listen),
      .advertise_address = absl::GetFlag(FLAGS_advertise_address).empty()
                               ? ""
                               : flags.GrpcAddress(FLAGS_advertise_address),
      .backend = flags.OneOf(FLAGS_backend, {"auto", "cuda", "cpu"}),
      .device = static_cast<int>(flags.Count(FLAGS_device, 0, 1023)),
      .lanes = static_cast<int>(flags.Count(FLAGS_lanes, 1, 64)),
      .max_batch_delay = flags.Time(FLAGS_max_batch_delay, absl::ZeroDuration(), absl::Hours(1)),
      .drain_timeout = flags.Time(FLAGS_drain_timeout, absl::ZeroDuration(), absl::Hours(24)),
      .hang_timeout = flags.Time(FLAGS_hang_timeout, absl::Milliseconds(100), absl::Hours(24)),
      .preload = absl::GetFlag(FLAGS_preload),
      .log_format = flags.OneOf(FLAGS_log_format, {"text", "json"}) == "json" ? LogFormat::kJson
                                                                              : LogFormat::kText,
      .limits = {
          .max_message_bytes =
              flags.Bytes(FLAGS_max_message_bytes, 1024, std::numeric_limits<int32_t>::max()),
          .max_list_entries = flags.Count(FLAGS_max_list_entries),
          .max_ops = flags.Count(FLAGS_max_ops),
          .max_run_time = flags.Time(FLAGS_max_run_time, absl::Nanoseconds(1), absl::Hours(24)),
          .max_queued_requests = flags.Count(FLAGS_max_queued_requests),
          .max_queued_bytes = flags.Bytes(FLAGS_max_queued_bytes),
          .max_resident_bytes = flags.Bytes(FLAGS_max_resident_bytes, 0),
          .max_shared_bytes = flags.Bytes(FLAGS_max_shared_bytes, shared_memory ? 1 : 0),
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
              flags.Time(FLAGS_max_connection_age, absl::ZeroDuration(), absl::Hours(24 * 7)),
          .max_tenant_programs = flags.Count(FLAGS_max_tenant_programs),
          .max_tenant_program_bytes = flags.Bytes(FLAGS_max_tenant_program_bytes),
          .max_tenant_graphs = flags.Count(FLAGS_max_tenant_graphs, 0),
          .max_tenant_graph_bytes = flags.Bytes(FLAGS_max_tenant_graph_bytes)}};
  ABSL_RETURN_IF_ERROR(flags.status());
  ABSL_RETURN_IF_ERROR(CheckAccess(config.endpoint));
  if (!shared_memory) config.limits.max_shared_bytes = 0;
  if (!config.endpoint.authenticates()) config.operators = {kDefaultTenant};
  return config;
}

}  // namespace gemmd::server
