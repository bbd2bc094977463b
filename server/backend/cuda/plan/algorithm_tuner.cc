#include "server/backend/cuda/plan/algorithm_tuner.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gemmd::server {
namespace {

// Times this close are a tie, which the library's order decides. A GPU at its power limit lowers
// its clock until single launches of most algorithms take equally long, yet over seconds those that
// the library puts first run up to 5% faster.
constexpr double kTie = 1.015;

int QuietUsesOf(const LtShape& shape) {
  return AlgorithmTuner::QuietUses(static_cast<double>(shape.batch) * shape.m * shape.n * shape.k);
}

}  // namespace

bool AlgorithmTuner::Suits(const LtShape& shape) {
  return !shape.c && !shape.bias && shape.activation == Activation::kNone &&
         !IsComplex(shape.accumulator) && !shape.by_address;
}

AlgorithmTuner::Record& AlgorithmTuner::RecordOf(const LtShape& shape) {
  if (records_.size() == kMostShapes && !records_.contains(shape)) records_.clear();
  return records_[shape];
}

AlgorithmTuner::Choice AlgorithmTuner::Choose(const LtShape& shape, const LtAlgorithm& usual) {
  const absl::MutexLock lock(mutex_);
  Record& record = RecordOf(shape);
  if (record.uses < QuietUsesOf(shape))
    return {.algorithm = usual, .wants_candidates = ++record.uses == QuietUsesOf(shape)};
  const size_t count = record.candidates.size();
  if (count < 2) return {usual};
  if (record.trials == kRounds * count) return {record.candidates[record.chosen]};
  const size_t trial = record.trials++ % count;
  return {record.candidates[trial], trial};
}

void AlgorithmTuner::Offer(const LtShape& shape, std::span<const LtAlgorithm> candidates,
                           absl::FunctionRef<bool(const LtAlgorithm&)> agrees) {
  std::vector<LtAlgorithm> kept;
  for (const LtAlgorithm& candidate : candidates) {
    if (kept.empty() || agrees(candidate)) kept.push_back(candidate);
  }
  const absl::MutexLock lock(mutex_);
  Record& record = RecordOf(shape);
  if (std::exchange(record.offered, true)) return;
  record.least_seconds.assign(kept.size(), std::numeric_limits<double>::infinity());
  record.candidates = std::move(kept);
}

void AlgorithmTuner::Report(const LtShape& shape, size_t trial, double seconds) {
  const absl::MutexLock lock(mutex_);
  const auto found = records_.find(shape);
  if (found == records_.end() || trial >= found->second.candidates.size()) return;
  Record& record = found->second;
  std::vector<double>& times = record.least_seconds;
  times[trial] = std::min(times[trial], seconds);
  if (++record.reports < kRounds * times.size() || !std::isfinite(times[0])) return;
  const double enough = kTie * std::ranges::min(times);
  record.chosen =
      std::ranges::find_if(times, [&](double time) { return time <= enough; }) - times.begin();
}

AlgorithmTuner::Standing AlgorithmTuner::Peek(const LtShape& shape, const LtAlgorithm& usual) {
  const absl::MutexLock lock(mutex_);
  const Record& record = RecordOf(shape);
  if (!record.offered) return {usual, std::max(QuietUsesOf(shape) - record.uses - 1, 0)};
  const size_t count = record.candidates.size();
  if (count < 2) return {usual, kForEver};
  return {record.candidates[record.chosen], record.reports < kRounds * count ? 0 : kForEver};
}

void AlgorithmTuner::CountUses(const LtShape& shape, int64_t uses) {
  const absl::MutexLock lock(mutex_);
  Record& record = RecordOf(shape);
  const int last_quiet = QuietUsesOf(shape) - 1;
  if (record.uses < last_quiet)
    record.uses = static_cast<int>(std::min<int64_t>(record.uses + uses, last_quiet));
}

}  // namespace gemmd::server
