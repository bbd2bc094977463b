// Random products on which the answer is exact, and to which every term contributes.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "server/program/dataflow.h"

namespace gemmd::test {

struct Problem {
  server::Dataflow flow;  // One step, on the slots of memory_map.h.
  ops::Arithmetic<server::View> arithmetic;
  // What the step computes. Where C is D, these have the values that D must be given first.
  std::vector<server::Product> products;
  bool in_place = false;
  // If the product is grouped: the rows at which the members of its B take over, and their end.
  std::vector<int64_t> offsets;
  int64_t result_bytes = 0;  // All results end before this.
};

Problem DrawProblem(std::mt19937_64& rng);

std::string Describe(const Problem& problem);

}  // namespace gemmd::test
