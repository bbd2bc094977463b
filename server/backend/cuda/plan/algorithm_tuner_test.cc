#include "server/backend/cuda/plan/algorithm_tuner.h"

#include <limits>

#include <gtest/gtest.h>

namespace gemmd::server {
namespace {

constexpr LtShape kShape = {.m = 512, .n = 512, .k = 512, .batch = 1};

// Uses a shape until it has settled, with candidate i taking `seconds[i]`, and returns the choice.
// Candidate `wrong` disagrees with the usual one.
uint64_t Settle(const std::vector<double>& seconds, uint64_t wrong = 99) {
  AlgorithmTuner tuner;
  auto choose = [&] {
    const AlgorithmTuner::Choice choice = tuner.Choose(kShape, {0});
    if (choice.wants_candidates) {
      std::vector<LtAlgorithm> candidates(seconds.size());
      for (size_t i = 0; i < seconds.size(); ++i) candidates[i] = {i};
      tuner.Offer(kShape, candidates, [&](const LtAlgorithm& one) { return one[0] != wrong; });
    }
    EXPECT_NE(choice.algorithm[0], wrong);
    return choice;
  };
  for (int use = 0; use < AlgorithmTuner::UsesToSettle(0x1p27); ++use) {
    const AlgorithmTuner::Choice choice = choose();
    if (use < AlgorithmTuner::QuietUses(0x1p27)) {
      EXPECT_TRUE(!choice.trial && choice.algorithm[0] == 0);
    }
    // Every fifth launch is held up by other work.
    if (choice.trial)
      tuner.Report(kShape, *choice.trial, seconds[choice.algorithm[0]] + (use % 5 == 0 ? 9 : 0));
  }
  const AlgorithmTuner::Choice last = choose();
  EXPECT_FALSE(last.trial);
  EXPECT_EQ(tuner.Peek(kShape, {0}).algorithm, last.algorithm);
  EXPECT_EQ(tuner.Peek(kShape, {0}).uses_left, AlgorithmTuner::kForEver);
  return last.algorithm[0];
}

TEST(AlgorithmTunerTest, SettlesOnTheFastest) {
  EXPECT_EQ(Settle({1, 1.2, 0.9, 0.95, 2, 2, 2, 2}), 2);
  EXPECT_EQ(Settle({1, std::numeric_limits<double>::infinity(), 0.5}), 2);
}

TEST(AlgorithmTunerTest, KeepsTheUsualOneUnlessAnotherIsClearlyFaster) {
  EXPECT_EQ(Settle({1, 0.995, 3}), 0);
  EXPECT_EQ(Settle({std::numeric_limits<double>::infinity(), 0.5}), 0);
  EXPECT_EQ(Settle({1}), 0);
  EXPECT_EQ(Settle({}), 0);
}

TEST(AlgorithmTunerTest, TheLibrarysOrderDecidesATie) {
  // Microseconds on an H200 at its power limit. Over seconds, 1 is 4% faster than 6.
  EXPECT_EQ(Settle({1446, 1406, 1414, 1421, 1444, 1534, 1397, 1405}), 1);
}

TEST(AlgorithmTunerTest, NeverUsesAnAlgorithmThatDisagrees) {
  EXPECT_EQ(Settle({1, 0.1, 0.9}, /*wrong=*/1), 2);
}

TEST(AlgorithmTunerTest, CountsReplaysTowardsTheTrials) {
  AlgorithmTuner tuner;
  tuner.CountUses(kShape, 1000);
  EXPECT_EQ(tuner.Peek(kShape, {0}).uses_left, 23);
  tuner.CountUses(kShape, 1000);
  EXPECT_EQ(tuner.Peek(kShape, {0}).uses_left, 0);
  EXPECT_TRUE(tuner.Choose(kShape, {0}).wants_candidates);
}

TEST(AlgorithmTunerTest, LeavesEpiloguesAlone) {
  EXPECT_TRUE(AlgorithmTuner::Suits(kShape));
  LtShape accumulating = kShape;
  accumulating.c.type = static_cast<int64_t>(DataType::kF32);
  EXPECT_FALSE(AlgorithmTuner::Suits(accumulating));
}

}  // namespace
}  // namespace gemmd::server
