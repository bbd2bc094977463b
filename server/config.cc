#include "server/config.h"

#include <cstdint>
#include <limits>

#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/flags/usage_config.h>

#include "server/program/errors.h"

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
ABSL_FLAG(int64_t, request_id_window, 65536, "How many of the latest request ids are remembered");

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
  int64_t Count(const absl::Flag<int64_t>& flag) { return Within(flag, 1, int64_t{1} << 24); }
  int64_t Bytes(const absl::Flag<int64_t>& flag, int64_t least = 1) {
    return Within(flag, least, int64_t{1} << 48);
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

}  // namespace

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
      .listen = absl::GetFlag(FLAGS_listen),
      .metrics_listen = absl::GetFlag(FLAGS_metrics_listen),
      .advertise_address = absl::GetFlag(FLAGS_advertise_address),
      .backend = absl::GetFlag(FLAGS_backend),
      .device = flags.Within(FLAGS_device, 0, 1023),
      .lanes = flags.Within(FLAGS_lanes, 1, 64),
      .max_batch_delay = flags.Within(FLAGS_max_batch_delay, absl::ZeroDuration(), absl::Hours(1)),
      .drain_timeout = flags.Within(FLAGS_drain_timeout, absl::ZeroDuration(), absl::Hours(24)),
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
          .request_id_window = flags.Count(FLAGS_request_id_window)}};
  ABSL_RETURN_IF_ERROR(flags.status());
  if (config.backend != "auto" && config.backend != "cuda" && config.backend != "cpu") {
    return absl::InvalidArgumentError(
        absl::StrCat("--backend is ", Quoted(config.backend), "; it must be auto, cuda or cpu"));
  }
  return config;
}

}  // namespace gemmd::server
