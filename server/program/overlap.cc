#include "server/program/overlap.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <queue>
#include <tuple>
#include <vector>

namespace gemmd::server {
namespace {

// Bounds the memory that the sweep takes.
constexpr size_t kMaxCombs = size_t{1} << 21;

struct Axis {
  int64_t stride = 0;  // In bytes.
  int64_t length = 1;
};

// A view as runs of contiguous bytes, repeated along up to three axes of growing stride.
struct Pattern {
  size_t touch;
  int slot;
  bool writes;
  bool repeats = false;  // Some axis has a stride of 0.
  int64_t begin;
  int64_t end;
  int64_t run_bytes;
  std::array<Axis, 3> axes;

  // Whether each step along an axis clears everything inside it.
  bool Nested() const {
    int64_t span = run_bytes;
    for (const Axis& axis : axes) {
      if (axis.length > 1 && axis.stride < span) return false;
      span += axis.stride * (axis.length - 1);
    }
    return true;
  }
};

Pattern PatternOf(const Touch& touch, size_t index) {
  const View& view = touch.view;
  Pattern pattern{.touch = index,
                  .slot = view.slot,
                  .writes = touch.writes,
                  .begin = view.offset,
                  .end = view.offset + view.SpanBytes()};
  std::array<Axis, 3> axes = {{{view.batch_stride, view.batch},
                               {view.row_stride, view.rows},
                               {view.col_stride, view.cols}}};
  std::ranges::sort(axes, {}, &Axis::stride);
  int64_t run = 1;
  size_t used = 0;
  for (const auto [stride, length] : axes) {
    if (length == 1) continue;
    if (stride == 0) {
      pattern.repeats = true;
    } else if (used == 0 && stride == run) {
      run *= length;
    } else {
      pattern.axes[used++] = {BytesOf(view.type, stride), length};
    }
  }
  pattern.run_bytes = BytesOf(view.type, run);
  return pattern;
}

// Meets intervals in order of their beginnings and reports the first collision.
class Sweep {
 public:
  Overlap Meet(int64_t begin, int64_t end, const Pattern& pattern) {
    if (begin < written_.end) return {Overlap::Kind::kFound, written_.touch, pattern.touch};
    if (pattern.writes && begin < read_.end) {
      return {Overlap::Kind::kFound, pattern.touch, read_.touch};
    }
    Reach& reach = pattern.writes ? written_ : read_;
    if (end > reach.end) reach = {end, pattern.touch};
    return {};
  }

 private:
  struct Reach {
    int64_t end = 0;
    size_t touch = 0;
  };
  Reach read_;
  Reach written_;
};

// The usual reason for spans to overlap: column blocks of one matrix. All runs of a block fall on
// the same bytes modulo the pitch, so one run can stand for them all.
bool ApartModuloPitch(std::span<const Pattern> patterns) {
  int64_t pitch = 0;
  for (const Pattern& pattern : patterns) {
    if (pattern.writes && !pattern.Nested()) return false;
    for (const Axis& axis : pattern.axes) pitch = std::gcd(pitch, axis.stride);
  }
  if (pitch == 0) return false;
  std::vector<std::pair<int64_t, const Pattern*>> starts;
  for (const Pattern& pattern : patterns) {
    // A second copy one pitch on meets the runs that wrap around.
    starts.emplace_back(pattern.begin % pitch, &pattern);
    starts.emplace_back(pattern.begin % pitch + pitch, &pattern);
  }
  std::ranges::sort(starts);
  Sweep sweep;
  return std::ranges::all_of(starts, [&](const auto& start) {
    const auto [begin, pattern] = start;
    return sweep.Meet(begin, begin + pattern->run_bytes, *pattern).kind == Overlap::Kind::kNone;
  });
}

// Merges every run of every pattern in address order. A comb is the runs along one axis.
Overlap SweepRuns(std::span<const Pattern> patterns, int64_t& runs_left) {
  struct Comb {
    int64_t begin;
    Axis axis;
    const Pattern* pattern;
    bool operator<(const Comb& other) const { return begin > other.begin; }
  };
  const size_t writer = std::ranges::find_if(patterns, &Pattern::writes)->touch;
  const Overlap undecided = {Overlap::Kind::kUndecided, writer, writer};

  std::priority_queue<Comb> combs;
  for (const Pattern& pattern : patterns) {
    std::array<Axis, 3> axes = pattern.axes;
    std::ranges::sort(axes, {}, &Axis::length);
    for (int64_t i = 0; i < axes[0].length; ++i) {
      for (int64_t j = 0; j < axes[1].length; ++j) {
        if (combs.size() == kMaxCombs || std::ssize(combs) >= runs_left) return undecided;
        combs.push({pattern.begin + i * axes[0].stride + j * axes[1].stride, axes[2], &pattern});
      }
    }
  }
  Sweep sweep;
  for (; !combs.empty(); --runs_left) {
    if (runs_left == 0) return undecided;
    Comb comb = combs.top();
    combs.pop();
    const Overlap overlap =
        sweep.Meet(comb.begin, comb.begin + comb.pattern->run_bytes, *comb.pattern);
    if (overlap.kind != Overlap::Kind::kNone) return overlap;
    comb.begin += comb.axis.stride;
    if (--comb.axis.length > 0) combs.push(comb);
  }
  return {};
}

// Checks patterns whose spans form one connected range.
Overlap CheckCluster(std::span<const Pattern> patterns, int64_t& runs_left) {
  if (std::ranges::none_of(patterns, &Pattern::writes)) return {};
  if (patterns.size() == 1 ? patterns[0].Nested() : ApartModuloPitch(patterns)) return {};
  return SweepRuns(patterns, runs_left);
}

}  // namespace

Overlap FindOverlap(std::span<const Touch> touches, int64_t& runs_left) {
  std::vector<Pattern> patterns;
  for (size_t i = 0; i < touches.size(); ++i) {
    if (touches[i].view.empty()) continue;
    patterns.push_back(PatternOf(touches[i], i));
    if (patterns.back().writes && patterns.back().repeats) return {Overlap::Kind::kFound, i, i};
  }
  std::ranges::sort(patterns, {}, [](const Pattern& p) { return std::tuple(p.slot, p.begin); });

  for (auto first = patterns.begin(); first != patterns.end();) {
    auto last = first + 1;
    for (int64_t end = first->end;
         last != patterns.end() && last->slot == first->slot && last->begin < end; ++last) {
      end = std::max(end, last->end);
    }
    const Overlap overlap = CheckCluster({first, last}, runs_left);
    if (overlap.kind != Overlap::Kind::kNone) return overlap;
    first = last;
  }
  return {};
}

}  // namespace gemmd::server
