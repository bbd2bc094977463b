// The order in which the tiles of a grouped product are handed out.
#pragma once

#include <cstdint>

#include "kernels/device/grid.cuh"

namespace gemmd::kernels::grouped {

// A tile's height is a multiple of this, so a group wastes eight rows on average.
inline constexpr int kRowUnit = 16;
// The columns of a tile, which two blocks share.
inline constexpr int kTileCols = 256;

struct alignas(16) Tile {
  int group = 0;
  int first_row = 0;
  int rows = 0;  // 0 once there are no more tiles.
  int first_col = 0;

  __device__ int units() const { return (rows + kRowUnit - 1) / kRowUnit; }
};

// Tiles are numbered group by group. A group's rows are cut evenly into as few tiles as can be, and
// its tiles run down bands of those, so that neighbours in time share their operands in the L2
// cache. One whole warp uses this, and keeps a window of 32 groups in its lanes.
template <int kMostRows>
class TileOrder {
 public:
  __device__ TileOrder(const int64_t* offsets, int groups, int across)
      : offsets_(offsets), groups_(groups), across_(across) {}

  // Numbers must not fall from one call to the next.
  __device__ Tile Find(uint32_t number) {
    while (number >= window_end_) {
      if ((first_group_ += 32) >= groups_) return {};
      LoadWindow();
    }
    const int lane = __popc(__ballot_sync(kAllLanes, end_ <= number));
    const uint32_t rows = __shfl_sync(kAllLanes, rows_, lane);
    const uint32_t down = TilesDown(rows);
    uint32_t within = number - (__shfl_sync(kAllLanes, end_, lane) - down * across_);
    const uint32_t band_top = within / (kBand * across_) * kBand;
    within -= band_top * across_;
    const uint32_t height = min(kBand, down - band_top);
    const uint32_t index = band_top + within % height;

    const uint32_t units = (rows + kRowUnit - 1) / kRowUnit;
    auto top = [&](uint32_t i) { return kRowUnit * (i * (units / down) + min(i, units % down)); };
    return {first_group_ + lane,
            static_cast<int>(__shfl_sync(kAllLanes, begin_, lane) + top(index)),
            static_cast<int>(min(top(index + 1), rows) - top(index)),
            static_cast<int>(within / height * kTileCols)};
  }

 private:
  static constexpr uint32_t kBand = 8;

  __device__ static uint32_t TilesDown(uint32_t rows) { return (rows + kMostRows - 1) / kMostRows; }

  __device__ void LoadWindow() {
    const int lane = threadIdx.x % 32;
    begin_ = offsets_[min(first_group_ + lane, groups_)];
    rows_ = offsets_[min(first_group_ + lane + 1, groups_)] - begin_;
    end_ = TilesDown(rows_) * across_;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kAllLanes, end_, distance);
      if (lane >= distance) end_ += before;
    }
    end_ += window_end_;
    window_end_ = __shfl_sync(kAllLanes, end_, 31);
  }

  const int64_t* offsets_;
  int groups_;
  uint32_t across_;
  int first_group_ = -32;
  uint32_t window_end_ = 0;
  // Of this lane's group: its rows, and the number after its last tile.
  uint32_t begin_ = 0;
  uint32_t rows_ = 0;
  uint32_t end_ = 0;
};

}  // namespace gemmd::kernels::grouped
