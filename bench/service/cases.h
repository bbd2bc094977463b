// The service cases.
#pragma once

#include "bench/report.h"
#include "bench/service/bench_fixture.h"

namespace gemmd::bench {

// Many calls: calls.cc.
void Latency(BenchFixture& fixture, const Reporter& report);
void StubLatency(BenchFixture& fixture, const Reporter& report);
void Tls(BenchFixture& fixture, const Reporter& report);
void Neighbour(BenchFixture& fixture, const Reporter& report);
void Unary(BenchFixture& fixture, const Reporter& report);
void Streams(BenchFixture& fixture, const Reporter& report);
void Merging(BenchFixture& fixture, const Reporter& report);
void Resident(BenchFixture& fixture, const Reporter& report);
void HostMemory(BenchFixture& fixture, const Reporter& report);

// One long call: chain.cc.
void Chain(BenchFixture& fixture, const Reporter& report);

// Too many calls: overload.cc.
void Overload(BenchFixture& fixture, const Reporter& report);

// Many bytes: transfers.cc.
void Large(BenchFixture& fixture, const Reporter& report);
void Upload(BenchFixture& fixture, const Reporter& report);
void SharedMemory(BenchFixture& fixture, const Reporter& report);
void Scaling(BenchFixture& fixture, const Reporter& report);

}  // namespace gemmd::bench
