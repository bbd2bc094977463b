#include "bench/report.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <span>

#include <nlohmann/json.hpp>

namespace gemmd::bench {

void Reporter::Print(const Row& row, double ratio) const {
  const nlohmann::ordered_json line = {{"case", name_},
                                       {"shape", row.shape},
                                       {"baseline", row.baseline},
                                       {"ours_value", row.ours_value},
                                       {"baseline_value", row.baseline_value},
                                       {"unit", row.unit},
                                       {"ratio", ratio},
                                       {"target", row.target}};
  std::cout << line << '\n' << std::flush;
  std::fprintf(stderr, "  %s: %.5g against %.5g %s; ratio %.2f, target %g\n", row.shape.c_str(),
               row.ours_value, row.baseline_value, row.unit.c_str(), ratio, row.target);
}

int RunCases(int argc, char** argv, const std::vector<Case>& cases) {
  const std::span prefixes(argv + 1, argv + argc);
  int status = 0;
  for (const Case& one : cases) {
    const auto chooses = [&](const char* prefix) { return one.name.starts_with(prefix); };
    if (!prefixes.empty() && std::ranges::none_of(prefixes, chooses)) continue;
    std::fprintf(stderr, "%s\n", one.name.c_str());
    const auto start = std::chrono::steady_clock::now();
    try {
      one.run(Reporter(one.name));
    } catch (const std::exception& error) {
      std::fprintf(stderr, "  FAILED: %s\n", error.what());
      status = 1;
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "  took %.1f s\n", took.count());
  }
  return status;
}

uint32_t Seed() {
  const char* text = std::getenv("GEMMD_BENCH_SEED");
  return text != nullptr ? std::stoul(text) : 1;
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

Pair Interleave(int rounds, const std::function<double()>& ours,
                const std::function<double()>& baseline) {
  std::vector<double> our_values;
  std::vector<double> baseline_values;
  for (int round = 0; round < rounds; ++round) {
    if (round % 2 == 0) our_values.push_back(ours());
    baseline_values.push_back(baseline());
    if (round % 2 == 1) our_values.push_back(ours());
  }
  return {Median(our_values), Median(baseline_values)};
}

}  // namespace gemmd::bench
