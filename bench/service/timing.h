// Timing and checking one step of a case.
#pragma once

#include <chrono>
#include <stdexcept>
#include <string>

namespace gemmd::bench {

template <typename Step>
double SecondsOf(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline void Require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

}  // namespace gemmd::bench
