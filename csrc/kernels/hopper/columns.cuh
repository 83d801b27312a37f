// Cuts the output's columns into tiles, of one width or of two.
#pragma once

#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

// How many tiles there are across, and how many of those have the full width.
template <class Tiling>
struct TileColumns {
  static constexpr int kNarrow = Tiling::kNarrowN, kExtra = Tiling::kN - kNarrow;

  int all, wide;

  int64_t width() const { return int64_t{all} * kNarrow + int64_t{wide} * kExtra; }

  // The widths of the busiest block's tiles, added up. Blocks take tiles in turn, wide ones first.
  int64_t most_work(int64_t tiles_down, int64_t blocks) const {
    return divide_up(tiles_down * all, blocks) * kNarrow +
           divide_up(tiles_down * wide, blocks) * kExtra;
  }

  // With two widths, it tries more and more tiles, until even narrow ones would be too many.
  static TileColumns cut(int n, int tiles_down, int blocks) {
    const int fewest = divide_up(n, Tiling::kN * Tiling::kClusterN);
    if constexpr (Tiling::kTwoWidths) {
      constexpr int kMostTries = 16;  // since this runs on every call
      const auto with = [&](int all) {
        return TileColumns{all, divide_up(std::max(n - all * kNarrow, 0), kExtra)};
      };
      TileColumns best = with(fewest);
      int64_t least_work = best.most_work(tiles_down, blocks);
      for (int all = fewest + 1; all < fewest + kMostTries && all * kNarrow < n + kExtra; ++all) {
        const int64_t work = with(all).most_work(tiles_down, blocks);
        if (work < least_work) best = with(all), least_work = work;
      }
      return best;
    } else {
      return {fewest, fewest};
    }
  }
};

}  // namespace archfit_ops::hopper
