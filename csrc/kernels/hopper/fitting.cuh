// Picks, for each call, the tile that wastes least of the last wave. Neighbouring shapes can differ
// by a third in this, which a table of the nearest measured shapes cannot follow.
#pragma once

#include "kernels/hopper/kernel.cuh"

namespace archfit_ops::hopper {

template <class Target, int kN>
using Cooperative = Tiling<Target, 128, kN, 128, 1, 1, false, 1, false>;
template <class Target, int kN, int kClusterM>
using PingPong = Tiling<Target, 128, kN, 128, kClusterM, 1, true, 1, false>;

template <class Target, int kClusterM>
int launch_fitting(const LinearProblem& problem, int band_rows, cudaStream_t stream) {
  int multiprocessors;
  ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
  const auto waves = [&](int tile_n, int cluster_m) {
    const int64_t clusters =
        int64_t{divide_up(problem.m, 128 * cluster_m)} * divide_up(problem.n, tile_n);
    return divide_up<int64_t>(clusters, multiprocessors / cluster_m);
  };
  // With one tile to a block, both warpgroups should work on it.
  if (waves(64, 1) == 1) return launch<Cooperative<Target, 64>>(problem, band_rows, stream);
  if (waves(128, 1) == 1) return launch<Cooperative<Target, 128>>(problem, band_rows, stream);
  const bool is_wide_better = waves(192, kClusterM) * 192 < waves(128, kClusterM) * 128;
  return is_wide_better ? launch<PingPong<Target, 192, kClusterM>>(problem, band_rows, stream)
                        : launch<PingPong<Target, 128, kClusterM>>(problem, band_rows, stream);
}

}  // namespace archfit_ops::hopper
