// The kernel benchmarks, by subject.
#pragma once

#include <vector>

#include "bench/report.h"

namespace gemmd::bench {

std::vector<Case> ScaleCases();
std::vector<Case> GemmCases();

}  // namespace gemmd::bench
