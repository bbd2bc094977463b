// Learns which of cuBLASLt's algorithms is fastest for the shapes that keep coming back. The
// library's first suggestion is often a few percent slower than another, and sometimes much more.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>

#include "server/backend/cuda/plan/lt_shape.h"

namespace gemmd::server {

// Once a shape has been used QuietUses times, its next uses try each candidate kRounds times, on
// real work. Thread-safe and bounded.
class AlgorithmTuner {
 public:
  static constexpr int kRounds = 3;
  static constexpr int kMostCandidates = 8;

  // For a product of so many multiply-adds. Timing a small one takes as long as many uses do.
  static constexpr int QuietUses(double work) { return work >= 0x1p32 ? 16 : 1024; }
  // After this many uses, one at a time, the choice is made.
  static constexpr int UsesToSettle(double work) {
    return QuietUses(work) + kRounds * kMostCandidates;
  }

  struct Choice {
    LtAlgorithm algorithm;
    std::optional<size_t> trial;    // If set, the caller times the launch and reports it.
    bool wants_candidates = false;  // If set, the caller offers some.
  };

  static constexpr int64_t kForEver = std::numeric_limits<int64_t>::max();
  struct Standing {
    LtAlgorithm algorithm;
    int64_t uses_left;  // For how many uses it is the choice.
  };

  // Whether it is plain enough that all algorithms round alike.
  static bool Suits(const LtShape& shape);

  // `usual` is the library's first suggestion.
  Choice Choose(const LtShape& shape, const LtAlgorithm& usual);
  // `candidates` start with the usual one. Of the others, only those whose result `agrees` with its
  // result are ever chosen.
  void Offer(const LtShape& shape, std::span<const LtAlgorithm> candidates,
             absl::FunctionRef<bool(const LtAlgorithm&)> agrees);
  // Infinity if the launch failed or was disturbed. Without a time of its own, the usual one stays.
  void Report(const LtShape& shape, size_t trial, double seconds);

  // For launches that are recorded and replayed: the choice without a use, and uses without a
  // choice.
  Standing Peek(const LtShape& shape, const LtAlgorithm& usual);
  void CountUses(const LtShape& shape, int64_t uses);

 private:
  static constexpr size_t kMostShapes = 8192;

  struct Record {
    int uses = 0;
    bool offered = false;
    size_t trials = 0;  // Handed out.
    size_t reports = 0;
    size_t chosen = 0;
    std::vector<LtAlgorithm> candidates;
    std::vector<double> least_seconds;  // Other work on the GPU can only add to a time.
  };

  Record& RecordOf(const LtShape& shape);

  absl::Mutex mutex_;
  absl::flat_hash_map<LtShape, Record> records_;
};

}  // namespace gemmd::server
