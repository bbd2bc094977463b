#include "server/scheduler/hazards.h"

#include <algorithm>
#include <random>

#include <gtest/gtest.h>

namespace gemmd::server {
namespace {

struct Live {
  std::shared_ptr<Hazards::Node> node;
  Footprint footprint;
};

bool Conflict(const Footprint& first, const Footprint& second) {
  return std::ranges::any_of(first, [&](const Extent& a) {
    return std::ranges::any_of(second, [&](const Extent& b) {
      return a.memory == b.memory && (a.writes || b.writes) && a.begin < b.end && b.begin < a.end;
    });
  });
}

TEST(HazardsTest, AJobIsBlockedExactlyWhileAnEarlierOneConflictsWithIt) {
  std::mt19937 rng(GTEST_FLAG_GET(random_seed));
  const Memory memories[] = {{nullptr, 256, false}, {nullptr, 256, false}};
  Hazards hazards;
  std::vector<Live> live;
  for (int step = 0; step < 20'000; ++step) {
    if (rng() % 24 >= live.size()) {
      Live& job = live.emplace_back(std::make_shared<Hazards::Node>());
      for (const bool writes : {false, true}) {
        const int64_t begin = rng() % 200;
        if (rng() % 3 != 0)
          job.footprint.push_back(
              {&memories[rng() % 2], begin, begin + 1 + static_cast<int64_t>(rng() % 50), writes});
      }
      hazards.Add(job.node, job.footprint);
    } else if (const auto job = live.begin() + rng() % live.size(); !job->node->blocked()) {
      const auto blocked = [&] {
        return std::ranges::count_if(live, [](const Live& l) { return l.node->blocked(); });
      };
      const auto before = blocked();
      std::vector<std::shared_ptr<Hazards::Node>> unblocked;
      hazards.Release(*job->node, unblocked);
      live.erase(job);
      ASSERT_EQ(std::ssize(unblocked), before - blocked()) << "step " << step;
    }
    for (auto job = live.begin(); job != live.end(); ++job) {
      const auto conflicts = [&](const Live& earlier) {
        return Conflict(earlier.footprint, job->footprint);
      };
      ASSERT_EQ(job->node->blocked(), std::any_of(live.begin(), job, conflicts)) << "step " << step;
    }
  }
}

// Each reference to a node is a place in a list.
TEST(HazardsTest, RangesThatCutAcrossManyReadersTakeLinearMemoryAndStayInOrder) {
  constexpr int64_t kCount = 2000;
  const Memory memory(nullptr, 2 * kCount, false);
  Hazards hazards;
  std::vector<std::shared_ptr<Hazards::Node>> nodes;
  const auto add = [&](Footprint footprint) {
    hazards.Add(nodes.emplace_back(std::make_shared<Hazards::Node>()), std::move(footprint));
  };
  Footprint scattered;
  for (int64_t i = 0; i < kCount; ++i) {
    add({{&memory, 0, 2 * kCount, false}});
    scattered.push_back({&memory, 2 * i, 2 * i + 1, false});
  }
  add(scattered);
  for (const Extent& extent : scattered) add({extent});
  for (int64_t i = 0; i < kCount; ++i) add({{&memory, 0, 2 * kCount, false}});
  int64_t references = 0;
  for (const auto& node : nodes) references += node.use_count();
  EXPECT_LT(references, 64 * 4 * kCount);

  add({{&memory, 0, 1, true}});
  std::vector<std::shared_ptr<Hazards::Node>> unblocked;
  for (const auto& node : nodes) {
    ASSERT_FALSE(node->blocked());
    ASSERT_EQ(nodes.back()->blocked(), node != nodes.back());
    hazards.Release(*node, unblocked);
  }
}

}  // namespace
}  // namespace gemmd::server
