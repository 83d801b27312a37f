// Divides a matmul's rows into tiles, for one matrix or for groups with their own weights.
#pragma once

#include <algorithm>

#include "kernels/launch.cuh"

namespace archfit_ops {

// A tile's rows. It may extend past `end`, but stores nothing there.
struct RowTile {
  int first, end, group;
};

// Prefix sums of tile counts, kept in shared memory. The groups are divided into 32 equal runs;
// entry i counts the tiles before run i, and the last entry is the total.
struct GroupIndex {
  int tiles_before[33];
};

struct UngroupedRows {
  static constexpr bool kIsGrouped = false;
  static constexpr int groups = 1;

  int max_tiles(int rows, int height) const { return divide_up(rows, height); }

  __device__ TileOrder prepare(const TileOrder& order, int, int, GroupIndex&) const {
    return order;
  }
  __device__ RowTile tile(int index, int rows, int height, const GroupIndex&) const {
    return {index * height, rows, 0};
  }
};

// Only the GPU knows the groups' sizes, so each block counts their tiles for itself.
struct GroupedRows {
  static constexpr bool kIsGrouped = true;

  const int32_t* boundaries;
  int groups;

  int max_tiles(int rows, int height) const { return rows / height + std::min(groups, rows); }

  // Fills `index`, and returns `order` with the true number of tile rows. Every thread of the block
  // must call it.
  __device__ TileOrder prepare(TileOrder order, int rows, int height, GroupIndex& index) const {
    if (const int run = threadIdx.x; run < 32) {
      int tiles = 0;
      for (int i = 0; i < run_length(); ++i) {
        tiles += tiles_in(run * run_length() + i, rows, height);
      }
      for (int offset = 1; offset < 32; offset *= 2) {
        const int earlier = __shfl_up_sync(~0u, tiles, offset);
        if (run >= offset) tiles += earlier;
      }
      index.tiles_before[run + 1] = tiles;
      if (run == 0) index.tiles_before[0] = 0;
    }
    __syncthreads();
    order.rows = index.tiles_before[32];
    return order;
  }

  __device__ RowTile tile(int number, int rows, int height, const GroupIndex& index) const {
    int run = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (index.tiles_before[run + step] <= number) run += step;
    }
    number -= index.tiles_before[run];
    int group = run * run_length();
    for (int tiles; number >= (tiles = tiles_in(group, rows, height)); ++group) number -= tiles;
    return {start(group, rows) + number * height, start(group + 1, rows), group};
  }

 private:
  __device__ int run_length() const { return divide_up(groups, 32); }

  // Returns a group's first row. It is clamped, so invalid boundaries cannot lead out of bounds.
  __device__ int start(int group, int rows) const {
    if (group == 0) return 0;
    return group < groups ? min(max(boundaries[group - 1], 0), rows) : rows;
  }

  __device__ int tiles_in(int group, int rows, int height) const {
    return divide_up(max(start(group + 1, rows) - start(group, rows), 0), height);
  }
};

}  // namespace archfit_ops
