// Picks a tile configuration on each call, with a cost model. Wave quantization can change a tile's
// efficiency by a third between neighbouring shapes, which a table of measured shapes cannot
// follow. This is what `fit = true` selects in tuning/*.toml.
#pragma once

// Tiles that are 160 or 224 wide need CuTe's extended WGMMA shapes, so this header must be included
// before CUTLASS's.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include <cmath>

#include "kernels/hopper/launch.cuh"

namespace archfit_ops::hopper {

template <class Target, int kN, int kClusterM = 1>
using Cooperative = Tiling<Target, 128, kN, 128, kClusterM, 1, false, 1, false>;
template <class Target, int kM, int kN, int kClusterM = 1, int kSplitK = 1>
using PingPong = Tiling<Target, kM, kN, 128, kClusterM, 1, true, kSplitK, false>;
template <class Target, int kN>
using TwoWidths =
    Tiling<Target, 128, kN, 128, 1, 1, true, 1, false, /*kMaxStages=*/16, /*kTwoWidths=*/true>;

// The cost model of one tiling: microseconds for each launch, each step along K and each tile. The
// coefficients were fitted to a few hundred shapes on an H100.
template <class Tiling>
struct CostModel {
  double launch, step, tile;

  // Returns the estimated time in microseconds, or infinity if this tiling should not be used.
  double estimate(GemmExtents extents, int multiprocessors) const {
    // Before CUDA 12.6, nvcc spills registers if a thread has over 128 accumulators.
    if (CUDART_VERSION < 12060 && Tiling::kAccumulators > 128) return INFINITY;
    const int down = divide_up(extents.m, Tiling::kM * Tiling::kClusterM);
    const int clusters = std::max(multiprocessors / Tiling::kClusterSize, 1);
    const auto columns = TileColumns<Tiling>::partition(extents.n, down, clusters);
    const double waves = double(down) * columns.width() / (Tiling::kN * clusters);
    // Split-K clusters are large, and cannot be placed so that they use every multiprocessor.
    if (Tiling::kIsSplitK && waves > 0.9) return INFINITY;
    // With two widths, TMA has to zero-fill any weight rows past the end, which is slow.
    if (Tiling::kTwoWidths && columns.width() >= extents.n + columns.kExtra) return INFINITY;
    // A last wave that is partly empty is somewhat faster than a full one.
    const double rounds = 0.55 * columns.max_block_work(down, clusters) / Tiling::kN + 0.45 * waves;
    const double compute =
        rounds * (divide_up(extents.k, Tiling::kK * Tiling::kSplitK) * step + tile);

    constexpr double kBytesInMicrosecond = 2.8e6;
    const double m = extents.m, n = extents.n, k = extents.k;
    const int input_reads = (columns.wide > 0) + (columns.wide < columns.all);
    const double memory = (input_reads * m * k + n * k + 2 * m * n) / kBytesInMicrosecond;
    // The 3-norm is a smooth maximum of the compute time and the memory time.
    return launch + std::cbrt(compute * compute * compute + memory * memory * memory);
  }
};

template <class Finisher, class Problem, class... Tilings>
int launch_cheapest(const Problem& problem, GemmExtents extents, int band_rows, cudaStream_t stream,
                    CostModel<Tilings>... costs) {
  int multiprocessors;
  ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
  const double times[] = {costs.estimate(extents, multiprocessors)...};
  int (*const launchers[])(const Problem&, int, cudaStream_t) = {launch<Tilings, Finisher>...};
  return launchers[std::min_element(times, std::end(times)) - times](problem, band_rows, stream);
}

template <class Target, class Finisher = NoFinish>
int launch_by_heuristic(const LinearProblem& problem, int band_rows, cudaStream_t stream) {
  // Each band of rows reads all the weights. If they do not fit in L2, make the bands as tall as L2
  // can hold, so that the weights are read less often.
  constexpr int kKeptBytes = 16 << 20;
  if (int64_t{problem.n} * problem.k > kKeptBytes) {
    band_rows = std::max(band_rows, std::min(kKeptBytes / problem.k, problem.m));
  }
  const GemmExtents extents{problem.m, problem.n, problem.k};
  if constexpr (Finisher::kFuses) {
    return launch_cheapest<Finisher>(problem, extents, band_rows, stream,
                                     CostModel<PingPong<Target, 64, 64>>{7.2, 0.175, 0.59},
                                     CostModel<PingPong<Target, 64, 64, 1, 4>>{6.0, 0.235, 3.37},
                                     CostModel<PingPong<Target, 64, 128>>{8.0, 0.227, 0.91},
                                     CostModel<PingPong<Target, 64, 256>>{9.9, 0.355, 1.62},
                                     CostModel<PingPong<Target, 128, 128>>{9.6, 0.359, 1.66},
                                     CostModel<TwoWidths<Target, 192>>{14.4, 0.428, 3.68},
                                     CostModel<Cooperative<Target, 128>>{7.9, 0.373, 2.11},
                                     CostModel<Cooperative<Target, 192>>{8.7, 0.507, 3.12});
  } else {
    return launch_cheapest<Finisher>(problem, extents, band_rows, stream,
                                     CostModel<PingPong<Target, 64, 64>>{6.6, 0.191, 0.08},
                                     CostModel<PingPong<Target, 64, 64, 1, 4>>{5.4, 0.235, 3.37},
                                     CostModel<PingPong<Target, 64, 128>>{6.8, 0.272, 0.0},
                                     CostModel<PingPong<Target, 64, 256>>{8.6, 0.384, 0.18},
                                     CostModel<PingPong<Target, 128, 160>>{9.5, 0.430, 0.20},
                                     CostModel<PingPong<Target, 128, 160, 2>>{8.5, 0.436, 0.54},
                                     CostModel<PingPong<Target, 128, 192>>{9.6, 0.507, 0.47},
                                     CostModel<TwoWidths<Target, 160>>{9.9, 0.429, 0.74},
                                     CostModel<TwoWidths<Target, 192>>{9.8, 0.513, 0.31},
                                     CostModel<Cooperative<Target, 128>>{6.6, 0.422, 0.71},
                                     CostModel<Cooperative<Target, 160>>{6.9, 0.460, 1.24},
                                     CostModel<Cooperative<Target, 192>>{6.8, 0.526, 1.20},
                                     CostModel<Cooperative<Target, 224>>{7.1, 0.604, 1.59},
                                     CostModel<Cooperative<Target, 256>>{7.4, 0.695, 1.32});
  }
}

// Image patches are slow to load, so the wider tiles multicast their weights within a cluster.
template <class Target>
int launch_by_heuristic(const ConvProblem& problem, int band_rows, cudaStream_t stream) {
  return launch_cheapest<NoFinish>(
      problem, PatchOperand<Cooperative<Target, 128>>::extents(problem), band_rows, stream,
      CostModel<PingPong<Target, 128, 160, 2>>{8.5, 0.436, 0.54},
      CostModel<Cooperative<Target, 128>>{6.6, 0.422, 0.71},
      CostModel<Cooperative<Target, 256, 2>>{7.3, 0.681, 1.48});
}

}  // namespace archfit_ops::hopper
