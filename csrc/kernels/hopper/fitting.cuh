// Picks, for each call, the tile that wastes least of the last wave. Neighbouring shapes can differ
// by a third in this, which a table of the nearest measured shapes cannot follow.
#pragma once

#include "kernels/hopper/kernel.cuh"

namespace archfit_ops::hopper {

template <class Target, int kN, int kClusterM = 1>
using Cooperative = Tiling<Target, 128, kN, 128, kClusterM, 1, false, 1, false>;
template <class Target, int kN, int kClusterM = 1, int kClusterN = 1>
using PingPong = Tiling<Target, 128, kN, 128, kClusterM, kClusterN, true, 1, false>;

template <class Tiling>
int64_t waves(const LinearProblem& problem, int multiprocessors) {
  const int64_t down = divide_up(problem.m, Tiling::kM * Tiling::kClusterM);
  const int64_t across = divide_up(problem.n, Tiling::kN * Tiling::kClusterN);
  return divide_up<int64_t>(down * across, multiprocessors / Tiling::kClusterSize);
}

// In columns times depth. Fitted to an H100: a narrow tile loads more for each product, and
// ping-pong hides every epilogue but the last, which one warpgroup does alone.
template <class Tiling>
double estimated_time(const LinearProblem& problem, int multiprocessors) {
  constexpr double kLoadsAsColumns = 40, kEpilogueAsDepth = 384;
  const double columns = waves<Tiling>(problem, multiprocessors) * (Tiling::kN + kLoadsAsColumns);
  return columns * problem.k + kEpilogueAsDepth * (Tiling::kPingPong ? 1.5 * Tiling::kN : columns);
}

template <class Target>
int launch_fitting(const LinearProblem& problem, int band_rows, cudaStream_t stream) {
  int multiprocessors;
  ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
  const auto run = [&](auto tiling) {
    return launch<decltype(tiling)>(problem, band_rows, stream);
  };

  // With one tile to a block, both warpgroups should work on it.
  using Narrow = Cooperative<Target, 64>;
  using Square = Cooperative<Target, 128>;
  if (waves<Narrow>(problem, multiprocessors) == 1) return run(Narrow{});
  if (waves<Square>(problem, multiprocessors) == 1) return run(Square{});
  // A short sum waits for its stores: a cluster only holds it up, and lower bands write faster.
  if (problem.k <= 1024) return launch<PingPong<Target, 128>>(problem, band_rows / 2, stream);

  // Longer ones multicast. Timed alone they do as well without, but in a model they are then up to
  // a third slower.
  using Small = PingPong<Target, 128, 1, 2>;
  using Medium = PingPong<Target, 192, 2>;
  using Large = Cooperative<Target, 256, 2>;
  const double small = estimated_time<Small>(problem, multiprocessors);
  const double medium = estimated_time<Medium>(problem, multiprocessors);
  const double large = estimated_time<Large>(problem, multiprocessors);
  if (small < std::min(medium, large)) return run(Small{});
  return medium < large ? run(Medium{}) : run(Large{});
}

}  // namespace archfit_ops::hopper
