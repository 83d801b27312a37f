// The persistent tile scheduler: which tiles a block computes, and which of their steps along K.
#pragma once

#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

template <class Tiling, class Rows>
struct Schedule {
  static constexpr int kClusterRows = Tiling::kM * Tiling::kClusterM;

  const TileOrder order;   // counts one tile for each cluster
  const int wide_columns;  // with two widths, the wide tiles are scheduled first
  const Rows& rows;
  const int row_count;
  const GroupIndex& groups;

  __device__ static int rank() { return blockIdx.x % Tiling::kClusterSize; }
  __device__ static int rank_m() { return rank() % Tiling::kClusterM; }
  __device__ static int rank_n() { return rank() / Tiling::kClusterM % Tiling::kClusterN; }
  __device__ static int part() { return rank() % Tiling::kSplitK; }
  __device__ static int first() { return blockIdx.x / Tiling::kClusterSize; }
  __device__ static int step() { return gridDim.x / Tiling::kClusterSize; }

  // Returns how many of the steps along K this block skips, and how many it then runs.
  __device__ static int2 k_range(int steps) {
    const int skipped = steps * part() / Tiling::kSplitK;
    return {skipped, steps * (part() + 1) / Tiling::kSplitK - skipped};
  }

  __device__ bool is_narrow(int index) const {
    return Tiling::kTwoWidths && index >= order.rows * wide_columns;
  }

  __device__ TileOrigin origin(int index) const {
    TileOrder part = order;
    if constexpr (Tiling::kTwoWidths) {
      part.columns = is_narrow(index) ? order.columns - wide_columns : wide_columns;
    }
    const int2 tile = part[is_narrow(index) ? index - order.rows * wide_columns : index];
    const RowTile row_tile = rows.tile(tile.x, row_count, kClusterRows, groups);
    const int column = is_narrow(index) ? wide_columns * Tiling::kN + tile.y * Tiling::kNarrowN
                                        : (tile.y * Tiling::kClusterN + rank_n()) * Tiling::kN;
    return {row_tile.first + rank_m() * Tiling::kM, column, row_tile.end, row_tile.group};
  }
};

}  // namespace archfit_ops::hopper
