// What the service cases share. Each part is made on first use; failures throw.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "bench/service/echo.h"
#include "client/load/workload.h"
#include "gemmd/client.h"
#include "tests/support/server_process.h"

namespace gemmd::bench {

struct PeerLatency {
  std::string peer;
  double seconds = 0;
};

class BenchFixture {
 public:
  test::ServerProcess& server();
  ClientOptions options() { return {.address = server().address()}; }
  EchoServer& echo();

  bool on_gpu() { return server().backend() == "cuda"; }
  void RequireGpu();
  // Divides long sides, so that the cases can be tried on the CPU backend.
  int64_t shrink() { return on_gpu() ? 1 : 16; }

  // "tiny", "rows", "large", "huge" or "giant".
  const load::Workload& workload(const std::string& name);
  // Such as "rows 1x8192x8192".
  std::string Label(const std::string& name);

  // From bench/peers/run_peers.py, under the working directory.
  PeerLatency FastestPeer(const std::string& workload);

 private:
  std::unique_ptr<test::ServerProcess> server_;
  std::optional<EchoServer> echo_;
  std::map<std::string, load::Workload> workloads_;
};

}  // namespace gemmd::bench
