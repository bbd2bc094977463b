#include "bench/service/bench_fixture.h"

#include <algorithm>
#include <format>
#include <vector>

#include <nlohmann/json.hpp>

#include "bench/service/timing.h"

namespace gemmd::bench {

test::ServerProcess& BenchFixture::server() {
  if (!server_) {
    auto started = test::ServerProcess::Start("auto", {"--shared_memory"});
    Require(started.ok(), started.status().ToString());
    server_ = *std::move(started);
  }
  return *server_;
}

EchoServer& BenchFixture::echo() { return echo_ ? *echo_ : echo_.emplace(); }

void BenchFixture::RequireGpu() { Require(on_gpu(), "its baseline needs a GPU"); }

const load::Workload& BenchFixture::workload(const std::string& name) {
  const int64_t side = 8192 / shrink();
  const std::map<std::string, load::Shape> shapes = {{"tiny", {64, 64, 64}},
                                                     {"rows", {1, side, side}},
                                                     {"large", {side / 2, side / 2, side / 2}},
                                                     {"huge", {side, side, side}},
                                                     {"giant", {2 * side, 2 * side, 2 * side}}};
  return workloads_.try_emplace(name, shapes.at(name)).first->second;
}

std::string BenchFixture::Label(const std::string& name) {
  const auto [m, n, k] = workload(name).shape();
  return std::format("{} {}x{}x{}", name, m, n, k);
}

PeerLatency BenchFixture::FastestPeer(const std::string& workload) {
  Subprocess peers(
      std::format("python3 bench/peers/run_peers.py {} --shrink={}", workload, shrink()));
  std::vector<PeerLatency> all;
  while (const std::optional<std::string> line = peers.ReadLine()) {
    const auto row = nlohmann::json::parse(*line);
    all.push_back({row.at("peer"), row.at("latency_seconds")});
  }
  Require(!all.empty(), "no peer ran " + workload + "; they need PyTorch and grpcio");
  return std::ranges::min(all, {}, &PeerLatency::seconds);
}

}  // namespace gemmd::bench
