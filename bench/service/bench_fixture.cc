#include "bench/service/bench_fixture.h"

#include <format>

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
                                                     {"huge", {side, side, side}}};
  return workloads_.try_emplace(name, shapes.at(name)).first->second;
}

std::string BenchFixture::Label(const std::string& name) {
  const auto [m, n, k] = workload(name).shape();
  return std::format("{} {}x{}x{}", name, m, n, k);
}

const BenchFixture::PeerBests& BenchFixture::Peers(const std::string& workload) {
  if (!peers_) {
    peers_.emplace();
    Subprocess peers(std::format("python3 bench/peers/run_peers.py --shrink={}", shrink()));
    while (const std::optional<std::string> line = peers.ReadLine()) {
      const auto row = nlohmann::json::parse(*line);
      PeerBests& best = (*peers_)[row.at("workload")];
      const PeerFigure rate = {row.at("peer"), row.at("per_second")};
      const PeerFigure latency = {rate.peer, row.at("latency_seconds")};
      const bool first = best.per_second.peer.empty();
      if (first || rate.value > best.per_second.value) best.per_second = rate;
      if (first || latency.value < best.latency_seconds.value) best.latency_seconds = latency;
    }
  }
  Require(peers_->contains(workload), "no peer ran " + workload + "; they need PyTorch and grpcio");
  return peers_->at(workload);
}

PeerFigure BenchFixture::BestPeerRate(const std::string& workload) {
  return Peers(workload).per_second;
}

PeerFigure BenchFixture::BestPeerLatency(const std::string& workload) {
  return Peers(workload).latency_seconds;
}

}  // namespace gemmd::bench
