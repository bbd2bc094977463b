#include "server/server.h"

#include <sys/resource.h>

#include <cstdlib>
#include <iostream>
#include <optional>
#include <thread>

#include <absl/log/log.h>
#include <absl/time/clock.h>

#include "server/base/errors.h"
#include "server/calls/services.h"
#include "server/metrics/http_server.h"
#include "server/preload/preloader.h"
#include "server/process/periodic.h"
#include "server/process/stop_signals.h"
#include "server/transport/rpc_server.h"

namespace gemmd::server {
namespace {

constexpr absl::Duration kHealthInterval = absl::Milliseconds(100);
constexpr absl::Duration kReleaseInterval = absl::Seconds(1);
constexpr absl::Duration kPreloadInterval = absl::Seconds(1);
// How long a server with a dead device goes on answering, so that its refusals get out.
constexpr absl::Duration kLastWords = absl::Seconds(1);
// How long cancelled calls get to wind up once the drain time is over.
constexpr absl::Duration kWindUp = absl::Seconds(3);

// The usual soft limit is 1,024, far below --max_connections.
void RaiseDescriptorLimit() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A lane can be in the middle of a step that outlasts any drain.
void ExitAfter(absl::Duration time) {
  std::thread([time] {
    absl::SleepFor(time);
    LOG(WARNING) << "exiting with work still running";
    std::_Exit(EXIT_SUCCESS);
  }).detach();
}

class Server {
 public:
  Server(const Config& config, Backend& backend, StopSignals& stop)
      : config_(config),
        backend_(backend),
        stop_(stop),
        limits_(LimitsFor(config, backend.info().buffer_bytes)),
        metrics_(backend.info(), config.lanes),
        accounts_(limits_, config.operators),
        store_(instance_id_,
               {limits_.max_resident_bytes, limits_.max_shared_bytes, limits_.max_buffers},
               {limits_.max_tenant_resident_bytes, limits_.max_tenant_shared_bytes,
                limits_.max_tenant_buffers},
               absl::Clock::GetRealClock()) {}

  absl::Status Run() {
    ABSL_RETURN_IF_ERROR(Assemble());
    // Probes are answered while the weights load, but no client can connect until they are there.
    ABSL_ASSIGN_OR_RETURN(http_, HttpServer::Start(config_.metrics_listen,
                                                   [this] { return metrics_.Render(UsageNow()); }));
    if (preloader_) {
      const absl::Status loaded = preloader_->Load();
      if (!loaded.ok()) return stop_.Arrived() ? absl::OkStatus() : loaded;
      reloads_.emplace(kPreloadInterval, [this] { preloader_->Poll(); });
    }
    ABSL_ASSIGN_OR_RETURN(const std::string address, rpc_->Listen());
    http_->SetReady(true);
    Announce(address);

    while (!stop_.Arrived(kHealthInterval)) {
      if (const absl::Status health = scheduler_->Health(); !health.ok()) Abandon(health);
    }
    LOG(INFO) << "draining for up to " << config_.drain_timeout;
    http_->SetReady(false);
    ExitAfter(config_.drain_timeout + kWindUp);
    rpc_->Drain(config_.drain_timeout);
    return scheduler_->Health();
  }

 private:
  absl::Status Assemble() {
    const bool many_tenants = config_.endpoint.authenticates();
    backend_.SetLimits(limits_);
    if (limits_.max_shared_bytes > 0) {
      ABSL_ASSIGN_OR_RETURN(shared_memory_, SharedMemory::Start(backend_, store_, many_tenants));
    }
    std::vector<std::unique_ptr<Lane>> lanes;
    for (int i = 0; i < config_.lanes; ++i) {
      ABSL_ASSIGN_OR_RETURN(lanes.emplace_back(), backend_.NewLane(/*urgent=*/i == 0));
    }
    scheduler_.emplace(
        backend_, backend_.info().speeds, std::move(lanes), absl::Clock::GetRealClock(),
        Scheduler::Options{.max_jobs = limits_.max_queued_requests,
                           .many_tenants = many_tenants,
                           .hang_timeout = config_.hang_timeout,
                           .batch_delay = config_.max_batch_delay,
                           .spin = config_.endpoint.spin,
                           .on_run = std::bind_front(&Metrics::RecordRun, &metrics_)});
    if (!config_.preload.empty()) {
      ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Lane> lane, backend_.NewLane(/*urgent=*/false));
      preloader_.emplace(config_.preload, backend_, std::move(lane), store_,
                         [this] { return stop_.Arrived(); });
    }
    releases_.emplace(kReleaseInterval, [this] { backend_.ReleaseIdleMemory(); });
    services_.emplace(backend_, store_, shared_memory_.get(), *scheduler_, accounts_, metrics_,
                      limits_, instance_id_, config_.advertise_address, config_.lanes,
                      many_tenants);
    ABSL_ASSIGN_OR_RETURN(rpc_, RpcServer::Create(config_.endpoint, *services_));
    return absl::OkStatus();
  }

  Usage UsageNow() {
    CacheUsage prepared;
    CacheUsage compiled;
    accounts_.ForEach([&](const Account& account) {
      prepared += account.programs.prepared_usage();
      compiled += account.programs.decoded_usage();
    });
    return {.queued_requests = scheduler_->jobs(),
            .queued_bytes = accounts_.queued_bytes().used(),
            .buffers = store_.buffers().used(),
            .resident_bytes = store_.resident_bytes().used(),
            .shared_bytes = store_.shared_bytes().used(),
            .preloaded_bytes = store_.HeldBy(kPreloaded).resident_bytes,
            .max_queued_bytes = limits_.max_queued_bytes,
            .max_resident_bytes = limits_.max_resident_bytes,
            .prepared_programs = prepared,
            .compiled_programs = compiled,
            .device = backend_.counters(),
            .tls_failing = rpc_->tls_failing(),
            .tokens_failing = rpc_->tokens_failing(),
            .preload_failing = preloader_ && preloader_->failing()};
  }

  void Announce(const std::string& address) const {
    const Endpoint& endpoint = config_.endpoint;
    LOG_IF(WARNING,
           !endpoint.tokens_file.empty() && endpoint.tls_cert.empty() && !IsLocal(endpoint.listen))
        << "tokens cross the network in the clear; give --tls_cert and --tls_key";
    LOG(INFO) << "gemmd " GEMMD_VERSION " is serving " << backend_.info().name << " as instance "
              << instance_id_;
    std::cout << "gemmd ready grpc=" << address << " metrics=" << http_->address()
              << " backend=" << backend_.info().backend << '\n'
              << std::flush;
  }

  // Runs no destructor: each would wait for a lane or for the driver.
  [[noreturn]] void Abandon(const absl::Status& why) {
    LOG(ERROR) << "exiting, because " << why.message();
    http_->SetFailed();
    rpc_->Fail(why);
    absl::SleepFor(kLastWords);
    std::_Exit(EXIT_FAILURE);
  }

  // In the order of their lifetimes: each may use those before it until it is destroyed.
  const Config& config_;
  Backend& backend_;
  StopSignals& stop_;
  const Limits limits_;
  const std::string instance_id_ = RandomHex(8);
  Metrics metrics_;
  Accounts accounts_;
  BufferStore store_;
  std::unique_ptr<SharedMemory> shared_memory_;
  std::optional<Scheduler> scheduler_;
  std::optional<Preloader> preloader_;
  std::optional<Periodic> reloads_;
  std::optional<Periodic> releases_;
  std::optional<Services> services_;
  std::unique_ptr<RpcServer> rpc_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace

int ServerMain(int argc, char** argv, BackendFactory make_backend) {
  StopSignals stop;
  const absl::StatusOr<Config> config = ReadConfig(argc, argv);
  auto run = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(config.status());
    StartLogging(config->log_format);
    RaiseDescriptorLimit();
    ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, make_backend(*config));
    return Server(*config, *backend, stop).Run();
  };
  const absl::Status status = run();
  if (status.ok()) return EXIT_SUCCESS;
  if (config.ok() && config->log_format == LogFormat::kJson) {
    LOG(ERROR) << status.message();
  } else {
    std::cerr << "gemmd: " << status.message() << '\n';
  }
  return EXIT_FAILURE;
}

}  // namespace gemmd::server
