// The kernel benchmarks, by subject.
#pragma once

#include <vector>

#include "bench/report.h"

namespace gemmd::bench {

std::vector<Case> ScaleCases();
std::vector<Case> LargeProductCases();
std::vector<Case> SmallProductCases();
std::vector<Case> ExpertCases();
std::vector<Case> SweepCases();
std::vector<Case> FormatCases();
std::vector<Case> NarrowExpertCases();
std::vector<Case> PassCases();
std::vector<Case> SearchCases();

}  // namespace gemmd::bench
