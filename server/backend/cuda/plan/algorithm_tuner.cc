#include "server/backend/cuda/plan/algorithm_tuner.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gemmd::server {
namespace {

// A smaller gain may be noise.
constexpr double kWorthChanging = 0.985;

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
  if (++record.reports < kRounds * times.size()) return;
  const auto fastest = std::ranges::min_element(times);
  if (std::isfinite(times[0]) && *fastest < kWorthChanging * times[0])
    record.chosen = fastest - times.begin();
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
