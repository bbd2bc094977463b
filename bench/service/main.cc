// gemmd-bench-service [PREFIX...]: the service/* cases, against a gemmd that it starts.
#include <functional>

#include "bench/service/cases.h"

int main(int argc, char** argv) {
  namespace bench = gemmd::bench;
  bench::BenchFixture fixture;
  const auto staged = [&](auto run) { return std::bind_front(run, std::ref(fixture)); };
  return bench::RunCases(argc, argv,
                         {{"service/latency", staged(bench::Latency)},
                          {"service/stub_latency", staged(bench::StubLatency)},
                          {"service/tls", staged(bench::Tls)},
                          {"service/neighbour", staged(bench::Neighbour)},
                          {"service/unary", staged(bench::Unary)},
                          {"service/stream", staged(bench::Streams)},
                          {"service/merging", staged(bench::Merging)},
                          {"service/chain", staged(bench::Chain)},
                          {"service/resident", staged(bench::Resident)},
                          {"service/overload", staged(bench::Overload)},
                          {"service/shared_memory", staged(bench::SharedMemory)},
                          {"service/upload", staged(bench::Upload)},
                          {"service/scaling", staged(bench::Scaling)},
                          {"service/host_memory", staged(bench::HostMemory)},
                          {"service/large", staged(bench::Large)}});
}
