// The overlap check and the arena, each against brute force.
#include <map>
#include <random>

#include <gtest/gtest.h>

#include "server/program/arena.h"
#include "server/program/overlap.h"

namespace gemmd::server {
namespace {

bool CollideByteByByte(const std::vector<Touch>& touches) {
  struct Byte {
    int touches = 0;
    bool written = false;
  };
  std::map<std::pair<int, int64_t>, Byte> bytes;
  for (const auto& [view, writes] : touches) {
    for (int64_t e = 0; e < view.elements(); ++e) {
      const int64_t index =
          view.Index(e / view.cols / view.rows, e / view.cols % view.rows, e % view.cols);
      for (int64_t at = BytesOf(view.type, index); at < BytesOf(view.type, index + 1); ++at) {
        Byte& byte = bytes[{view.slot, view.offset + at}];
        byte.written |= writes;
        if (++byte.touches > 1 && byte.written) return true;
      }
    }
  }
  return false;
}

TEST(OverlapTest, FindsExactlyTheWritesThatShareAByte) {
  constexpr int kRounds = 50'000;
  std::mt19937 rng(GTEST_FLAG_GET(random_seed));
  const auto below = [&](int limit) { return static_cast<int64_t>(rng() % limit); };
  int collisions = 0;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<Touch> touches(1 + below(3));
    for (auto& [view, writes] : touches) {
      // Every other round has one pitch, as blocks of one matrix do.
      const int64_t pitch = round % 2 == 0 ? 12 : 3 + below(10);
      view = {{below(4) == 0 ? DataType::kI16 : DataType::kU8, 1 + below(2), below(4), 1 + below(3),
               below(2) == 0 ? 4 * pitch : below(9), pitch, 1},
              below(8) == 0 ? 1 : 0,
              2 * below(16)};
      if (below(4) == 0) view = Transposed(view);
      writes = below(2) == 0;
    }
    const bool collide = CollideByteByByte(touches);
    int64_t runs_left = kMostOverlapRuns;
    ASSERT_EQ(FindOverlap(touches, runs_left).kind,
              collide ? Overlap::Kind::kFound : Overlap::Kind::kNone)
        << "round " << round;
    collisions += collide;
  }
  EXPECT_GT(collisions, kRounds / 10);
  EXPECT_LT(collisions, kRounds - kRounds / 10);
}

TEST(ArenaTest, SharesSpaceOnlyBetweenTemporariesThatNeverMeet) {
  constexpr int kSteps = 200;
  std::mt19937 rng(GTEST_FLAG_GET(random_seed));
  // Step i makes slot i + 1 from one of the few before it.
  Dataflow flow;
  const auto bytes = [&] { return Layout::RowMajor(DataType::kU8, 1, 1 + rng() % 3000); };
  std::vector<View> views = {flow.AddTemporary(bytes())};
  std::vector<int> last_use(kSteps + 1);
  for (int step = 0; step < kSteps; ++step) {
    const int input = step - static_cast<int>(rng() % std::min(step + 1, 5));
    views.push_back(flow.AddTemporary(bytes()));
    flow.steps.push_back({ops::Convert<View>{{views[input]}, views.back()}});
    last_use[input] = last_use[step + 1] = step;
  }
  for (const int kept : {0, 50}) last_use[kept] = kSteps;
  flow.slots[0].input = flow.slots[50].result = 0;
  flow.results = 1;

  Arena arena(flow);
  EXPECT_LE(arena.bytes(), 12 * 3072);
  const auto begin = [&](int slot) { return arena.offset(slot); };
  const auto end = [&](int slot) { return begin(slot) + flow.slots[slot].bytes; };
  for (int slot = 0; slot <= kSteps; ++slot) {
    EXPECT_EQ(begin(slot) % Arena::kAlignment, 0);
    EXPECT_LE(end(slot), arena.bytes());
    for (int earlier = 0; earlier < slot; ++earlier) {
      if (last_use[earlier] < slot - 1) continue;
      ASSERT_TRUE(end(earlier) <= begin(slot) || end(slot) <= begin(earlier))
          << earlier << " and " << slot;
    }
  }
}

}  // namespace
}  // namespace gemmd::server
