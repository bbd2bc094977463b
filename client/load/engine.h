// Drives calls at a fixed concurrency or a fixed rate, and measures them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gemmd/error.h"
#include "gemmd/program.h"

namespace gemmd::load {

// How one call ended.
struct Verdict {
  std::optional<Error> error;
  bool wrong = false;  // It succeeded, with the wrong answer.
  CallStats stats;
};

// One client of the service under load. Thread-safe.
class Caller {
 public:
  virtual ~Caller() = default;

  // Makes call number `call` and waits for it.
  virtual Verdict Call(int64_t call) = 0;
  // Starts it. `done` runs once, on any thread, and may start another.
  virtual void Start(int64_t call, std::function<void(const Verdict&)> done) = 0;
};

using Callers = std::vector<std::unique_ptr<Caller>>;

enum class Mode : uint8_t {
  kBlocking,   // Each call in flight has a thread.
  kPipelined,  // Each completion starts the next call.
  kFixedRate,  // Calls start on schedule, however earlier ones fare.
};

struct Plan {
  Mode mode = Mode::kPipelined;
  // The calls in flight for each caller. At a fixed rate, a call that would exceed it is skipped.
  int concurrency = 1;
  double calls_per_second = 0;  // Of all callers together, for kFixedRate.
  std::chrono::duration<double> duration{1};
};

struct Measurement {
  double seconds = 0;  // Until the last call had ended.
  // Of the calls with right answers, sorted. At a fixed rate they count from the scheduled start.
  std::vector<double> latencies;
  int64_t wrong = 0;
  int64_t skipped = 0;
  std::map<ErrorCode, int64_t> failures;
  std::string first_failure;
  // Sums over the calls with right answers.
  double queue_seconds = 0;
  double copy_in_seconds = 0;
  double compute_seconds = 0;
  double copy_out_seconds = 0;
  double batch_sizes = 0;

  double per_second() const { return static_cast<double>(latencies.size()) / seconds; }
  // 0.5 gives the median. 0 if no call succeeded.
  double Latency(double quantile) const;
};

// Returns once every call that it started has ended. With a fixed concurrency, a call that fails
// for any reason but overload or its deadline is not replaced.
Measurement Drive(const Callers& callers, const Plan& plan);

}  // namespace gemmd::load
