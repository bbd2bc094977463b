#include "server/backend/cuda/long_runs.h"

#include <atomic>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

namespace gemmd::server {
namespace {

TEST(LongRunsTest, TellsAWatcherOfAnyRunThatOverlapsIt) {
  LongRuns runs;
  EXPECT_TRUE(runs.Watch([] {}));
  EXPECT_FALSE(runs.Watch([&] { runs.Begin(), runs.End(); }));
  runs.Begin();
  EXPECT_FALSE(runs.Watch([&] { runs.End(); }));
  EXPECT_FALSE(runs.any());
}

TEST(LongRunsTest, GoesAheadWhenItsPatienceEnds) {
  LongRuns runs;
  runs.Begin();
  runs.Begin();
  bool ran = false;
  EXPECT_FALSE(runs.RunAlone(absl::Milliseconds(1), [&] { ran = true; }));
  EXPECT_TRUE(ran);
  runs.End();
  EXPECT_TRUE(runs.RunAlone(absl::ZeroDuration(), [] {}));
}

TEST(LongRunsTest, GivesEachOfSeveralBusyLanesItsTurnAlone) {
  LongRuns runs;
  std::atomic<int> working = 0;
  const auto work = [&] {
    const int others = working++;
    std::this_thread::yield();
    return --working + others;
  };
  std::vector<std::jthread> lanes(3);
  for (std::jthread& lane : lanes) {
    lane = std::jthread([&] {
      for (int run = 0; run < 200; ++run) {
        runs.Begin();
        work();
        if (run % 4 == 0) {
          EXPECT_TRUE(runs.RunAlone(absl::Seconds(30), [&] { EXPECT_EQ(work(), 0); }));
        }
        runs.End();
      }
    });
  }
}

}  // namespace
}  // namespace gemmd::server
