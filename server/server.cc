#include "server/server.h"

#include <csignal>
#include <cstdlib>
#include <iostream>

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log.h>

#include "server/metrics/http_server.h"
#include "server/program/errors.h"
#include "server/rpc/rpc_server.h"
#include "server/rpc/services.h"

namespace gemmd::server {
namespace {

// Threads inherit the mask, so only sigwait sees these.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  return signals;
}

absl::Status Serve(const Config& config, Backend& backend, const sigset_t& stop_signals) {
  const DeviceInfo& device = backend.info();
  Limits limits = config.limits;
  if (limits.max_resident_bytes == 0) limits.max_resident_bytes = device.buffer_bytes;
  absl::Clock& clock = absl::Clock::GetRealClock();
  const std::string instance_id = RandomHex(8);

  // In the order of their lifetimes: each may use those before it until it is destroyed.
  Metrics metrics(device, config.lanes);
  Budget queued_bytes(limits.max_queued_bytes);
  RequestLog requests(limits.request_id_window);
  BufferStore store(
      instance_id, {limits.max_resident_bytes, limits.max_shared_bytes, limits.max_buffers}, clock);
  std::unique_ptr<SharedMemory> shared_memory;
  if (limits.max_shared_bytes > 0) {
    ABSL_ASSIGN_OR_RETURN(shared_memory, SharedMemory::Start(backend, store));
  }
  std::vector<std::unique_ptr<Lane>> lanes;
  for (int i = 0; i < config.lanes; ++i) {
    ABSL_ASSIGN_OR_RETURN(lanes.emplace_back(), backend.NewLane(/*urgent=*/i == 0));
  }
  Scheduler scheduler(std::move(lanes), clock,
                      {.max_jobs = limits.max_queued_requests,
                       .batch_delay = config.max_batch_delay,
                       .on_run = std::bind_front(&Metrics::RecordRun, &metrics)});
  Services services = {
      backend, store,       shared_memory.get(),      scheduler,   queued_bytes, requests, metrics,
      limits,  instance_id, config.advertise_address, config.lanes};

  ABSL_ASSIGN_OR_RETURN(
      const auto http, HttpServer::Start(config.metrics_listen, [&] {
        return metrics.Render({scheduler.jobs(), queued_bytes.used(), store.buffers().used(),
                               store.resident_bytes().used(), store.shared_bytes().used(),
                               backend.counters()});
      }));
  ABSL_ASSIGN_OR_RETURN(const auto rpc, RpcServer::Start(config.listen, services));
  http->SetReady(true);
  LOG(INFO) << "gemmd " GEMMD_VERSION " is serving " << device.name << " as instance "
            << instance_id;
  std::cout << "gemmd ready grpc=" << rpc->address() << " metrics=" << http->address()
            << " backend=" << device.backend << '\n'
            << std::flush;

  int signal = 0;
  sigwait(&stop_signals, &signal);
  LOG(INFO) << "draining for up to " << config.drain_timeout;
  http->SetReady(false);
  rpc->Drain(config.drain_timeout);
  return absl::OkStatus();
}

}  // namespace

int ServerMain(int argc, char** argv, BackendFactory make_backend) {
  const sigset_t stop_signals = BlockStopSignals();
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kInfo);

  auto run = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Config config, ReadConfig(argc, argv));
    ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend, make_backend(config));
    return Serve(config, *backend, stop_signals);
  };
  const absl::Status status = run();
  if (!status.ok()) std::cerr << "gemmd: " << status.message() << '\n';
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace gemmd::server
