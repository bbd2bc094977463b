// Times each stage of a request's way to the device at a count and at ten times that count, for
// every count that a request can hold. Work of n log n takes about 13 times as long, or some more
// once it leaves the processor's caches, and quadratic work 100 times.
#include <algorithm>
#include <chrono>
#include <limits>
#include <map>

#include <absl/strings/substitute.h>

#include "bench/host/cases.h"
#include "server/scheduler/hazards.h"
#include "tests/planned/picky_oracle.h"
#include "tests/support/in_process.h"

namespace gemmd::bench {
namespace {

using absl::Substitute;
using server::FromText;

constexpr double kMostGrowth = 30;
// Quicker stages are all noise.
constexpr double kLeastSeconds = 100e-6;

// A 2 x 2 matrix at the place `i` of the one buffer, with a gap after it.
std::string Place(int i) {
  return Substitute("type: DATA_TYPE_F32 rows: 2 cols: 2 buffer {id: 'all' offset: $0}", 32 * i);
}
std::string Into(int i) { return Substitute("buffer {id: 'all' offset: $0}", 32 * (i + 1)); }

std::string Each(int count, const std::function<std::string(int)>& text) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text(i) + " ";
  return all;
}

std::string List(int count, const std::function<std::string(int)>& problem) {
  return "ops {gemm_array {" + Each(count, [&](int i) { return "problems {" + problem(i) + "}"; }) +
         "}} ";
}

struct Family {
  const char* name;
  int count;
  std::function<std::string(int)> request;
  bool queued = false;  // Whether as many readers of the whole buffer are ahead of it.
};

std::vector<Family> Families() {
  const std::string two = Substitute("a {$0} b {$0}", Place(0));
  const std::string scales = "rows: 1 cols: 32 scales {rows: 1 cols: 1 buffer {id: 'all'}}";
  return {
      {"ops", 100,
       [=](int n) {
         return Each(
             n, [&](int i) { return Substitute("ops {gemm {$0 output {name: '$1'}}}", two, i); });
       }},
      {"searches", 50,
       [=](int n) {
         return Each(n, [&](int i) {
           return Substitute(
               "ops {gemm {$0 output {name: '$1'}}} ops {top_k {input {value: '$1'} k: 1}}", two,
               i);
         });
       }},
      {"inline products", 4000,
       [](int n) {
         return List(n, [](int) {
           return "a {type: DATA_TYPE_U8 rows: 1 cols: 1 data: 'a'} b {rows: 1 cols: 1 values: 1}";
         });
       }},
      {"temporaries with holes", 2000,
       [=](int n) {
         const auto outer = [](int i) {
           return Substitute("a {$0 rows: 10 cols: 1} b {$0 rows: 1 cols: 10} output {name: 'u$1'}",
                             "type: DATA_TYPE_F32 buffer {id: 'all'}", i);
         };
         return List(n, [&](int i) { return Substitute("$0 output {name: 't$1'}", two, i); }) +
                List(n, outer) + List(n / 2, [](int i) {
                  return Substitute("a {value: 't$0'} b {value: 't$0'}", 2 * i);
                });
       }},
      {"scattered writes", 4000,
       [=](int n) {
         return List(n, [&](int i) { return Substitute("$0 output {$1}", two, Into(i)); });
       }},
      {"updates in place", 4000,
       [=](int n) {
         return List(n, [&](int i) {
           return Substitute("$0 c {$1} output {$2}", two, Place(i + 1), Into(i));
         });
       }},
      {"column blocks", 4000,
       [=](int n) {
         return List(n, [&](int i) {
           return Substitute("$0 output {leading_dimension: 400000 $1}", two, Into(i));
         });
       }},
      {"scattered reads behind readers", 4000,
       [](int n) { return List(n, [](int i) { return Substitute("a {$0} b {$0}", Place(i)); }); },
       true},
      {"buffers", 4000,
       [](int n) {
         return List(n, [](int i) {
           return Substitute("a {$0} b {$0}",
                             Substitute("type: DATA_TYPE_U8 rows: 1 cols: 1 buffer {id: '$0'}", i));
         });
       }},
      {"new buffers", 4000,
       [=](int n) { return List(n, [&](int) { return two + " output {new_buffer {}}"; }); }},
      {"scale tensors", 4000,
       [=](int n) {
         return "ops {swizzle_scales {recipe: RECIPE_MXFP8 " +
                Each(n, [&](int) { return "tensors {" + scales + "}"; }) + "}}";
       }},
      {"group members", 4000,
       [](int n) {
         return Substitute(
             "ops {swizzle_scales {recipe: RECIPE_MXFP8 group {count: $0 cols: 32 member_rows {$1} "
             "scales {buffer {id: 'all'}} output {new_buffer {}}}}}",
             n, Each(n, [](int) { return "integers: 1"; }));
       }},
      {"interleaved experts", 4000,
       [](int n) {
         return Substitute(
             "ops {gemm_grouped {a {type: DATA_TYPE_F32 rows: $0 cols: 2 buffer {id: 'all'}} $1 "
             "group_sizes {$2}}}",
             n,
             Each(n,
                  [](int i) {
                    return Substitute(
                        "b_list {$0 order: ORDER_ROW_MAJOR_INTERLEAVED interleave: 2}", Place(i));
                  }),
             Each(n, [](int) { return "integers: 1"; }));
       }},
      {"routed tokens", 20'000,
       [](int n) {
         return Substitute(
             "ops {gemm_grouped {a {type: DATA_TYPE_F32 rows: $0 cols: 2 buffer {id: 'all'}} b "
             "{$1} routing {expert_ids {rows: $0 cols: 1 $2}}}}",
             n, Place(0), Each(n, [](int) { return "integers: 0"; }));
       }},
      {"members of a batch", 20'000,
       [](int n) {
         const char* side =
             "type: DATA_TYPE_F8_E4M3 batch_stride: 0 buffer {id: 'all'} scales {recipe: "
             "RECIPE_BLOCK_2D matrix {buffer {id: 'all'}}}";
         return Substitute(
             "ops {gemm_strided_batched {batch_count: $0 a {rows: 256 cols: 256 $1} b {rows: 256 "
             "cols: 256 $1} output {name: 'd'}}}",
             n, side);
       }},
  };
}

// The least seconds of each stage, over a few tries.
std::map<std::string, double> TimeStages(server::InProcess& parts, const Family& family,
                                         int count) {
  auto request = FromText<v1::ExecuteRequest>(family.request(count));
  std::map<std::string, double> seconds;
  auto time = [&](const char* stage, const auto& work) {
    const auto start = std::chrono::steady_clock::now();
    auto result = work();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    double& least = seconds.try_emplace(stage, taken.count()).first->second;
    least = std::min(least, taken.count());
    return result;
  };
  for (int round = 0; round < 3; ++round) {
    const auto bound = time("decoding", [&] { return parts.Bind(request); });
    if (!bound.ok())
      throw std::runtime_error(absl::StrCat(family.name, ": ", bound.status().message()));
    const server::Program& program = *bound->decoded->program;
    const server::Bindings bindings = time("admission", [&] {
      std::ignore = server::Program(program.flow(), parts.backend->info().speeds);
      return bound->bindings();
    });
    time("ordering", [&] {
      server::Hazards hazards;
      std::vector<std::shared_ptr<server::Hazards::Node>> nodes;
      auto add = [&](server::Footprint footprint) {
        hazards.Add(nodes.emplace_back(std::make_shared<server::Hazards::Node>()),
                    std::move(footprint));
      };
      const server::Memory* first = bindings.buffers.empty() ? nullptr : bindings.buffers[0].get();
      for (int i = 0; family.queued && i < count; ++i) add({{first, 0, first->bytes(), false}});
      // The second call of a program finds the first's ranges there.
      for (int call = 0; call < 2; ++call) add(FootprintOf(program.ranges(), bindings));
      std::vector<std::shared_ptr<server::Hazards::Node>> unblocked;
      for (const auto& node : nodes) hazards.Release(*node, unblocked);
      return unblocked;
    });
    server::Dataflow plan = program.flow();
    server::PickyOracle oracle;
    if (!time("planning", [&] { return Plan(plan, server::kHopper, oracle); }).ok())
      throw std::runtime_error(absl::StrCat(family.name, " cannot be planned"));
    time("placement", [&] { return server::Arena(plan); });
  }
  return seconds;
}

}  // namespace

void MeasureStages(const Reporter& reporter) {
  server::Limits uncached = server::InProcess::kLimits;
  uncached.max_tenant_programs = 0;
  server::InProcess parts(uncached);
  parts.Add({.id = "all", .bytes = 32 << 20});
  for (int i = 0; i < 40'000; ++i) parts.Add({.id = absl::StrCat(i), .bytes = 1});

  for (const Family& family : Families()) {
    const auto small = TimeStages(parts, family, family.count);
    std::pair<double, std::string> worst;
    for (const auto& [stage, seconds] : TimeStages(parts, family, 10 * family.count))
      worst = std::max(worst, {seconds / std::max(small.at(stage), kLeastSeconds), stage});
    reporter.LowerIsBetter({absl::StrCat(10 * family.count, " ", family.name, ": ", worst.second),
                            "the limit for ten times the count", worst.first, kMostGrowth,
                            "x the time", 1});
  }
}

}  // namespace gemmd::bench
