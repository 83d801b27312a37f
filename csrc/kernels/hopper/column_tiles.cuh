// Divides the output's columns into tiles, of one width or of two. Two widths even out the last
// wave as Stream-K would, but need no workspace.
#pragma once

#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

// `all` is the number of tiles along N, and `wide` is how many of them have the full width.
template <class Tiling>
struct TileColumns {
  static constexpr int kNarrow = Tiling::kNarrowN, kExtra = Tiling::kN - kNarrow;

  int all, wide;

  int64_t width() const { return int64_t{all} * kNarrow + int64_t{wide} * kExtra; }

  // Returns the total width of the tiles that the busiest block computes. Tiles are dealt to blocks
  // round-robin, wide ones first.
  int64_t max_block_work(int64_t tiles_down, int64_t blocks) const {
    return divide_up(tiles_down * all, blocks) * kNarrow +
           divide_up(tiles_down * wide, blocks) * kExtra;
  }

  // Divides n columns into tiles. With two widths, it picks the mix that gives the busiest block
  // the least work, raising the tile count until even narrow tiles alone would overshoot n.
  static TileColumns partition(int n, int tiles_down, int blocks) {
    const int fewest = divide_up(n, Tiling::kN * Tiling::kClusterN);
    if constexpr (Tiling::kTwoWidths) {
      constexpr int kMaxTries = 16;  // the search runs on every launch, so it is bounded
      const auto with = [&](int all) {
        return TileColumns{all, divide_up(std::max(n - all * kNarrow, 0), kExtra)};
      };
      TileColumns best = with(fewest);
      int64_t best_work = best.max_block_work(tiles_down, blocks);
      for (int all = fewest + 1; all < fewest + kMaxTries && all * kNarrow < n + kExtra; ++all) {
        const int64_t work = with(all).max_block_work(tiles_down, blocks);
        if (work < best_work) best = with(all), best_work = work;
      }
      return best;
    } else {
      return {fewest, fewest};
    }
  }
};

}  // namespace archfit_ops::hopper
