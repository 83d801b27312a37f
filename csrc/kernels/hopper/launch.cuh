// Builds the Hopper kernel's parameters for a problem, and launches it.
#pragma once

#include "kernels/hopper/column_tiles.cuh"
#include "kernels/hopper/kernel.cuh"

namespace archfit_ops::hopper {

// Returns how many clusters to launch for this many tiles.
template <class Tiling>
int count_clusters(int tiles, int multiprocessors) {
  // With split-K, shared memory has room for one reduction, so each cluster takes one tile.
  if (Tiling::kIsSplitK) return tiles;
  const int max_clusters = std::min(tiles, multiprocessors / Tiling::kClusterSize);
  if (Tiling::kClusterSize == 1) return max_clusters;
  // Launching the fewest clusters that need no extra wave is a few percent faster. That does not
  // hold for single blocks, which mostly serve problems with a small K.
  return divide_up(tiles, divide_up(tiles, max_clusters));
}

// Returns whether to use programmatic dependent launch. Blocks that start early are placed wherever
// the previous kernel leaves room. Neighbouring blocks, which load the same tiles, then end up far
// apart, and their loads are not served together, which slows a kernel with a large K. A large tile
// loads less for each multiply, and is safe if it also multicasts its loads or takes over the
// multiprocessors of a sibling's blocks.
template <class Tiling>
bool gains_from_early_start(const TileOrder& order, int clusters, int steps, bool follows_sibling) {
  constexpr int kMaxStepsOfSmallK = 8, kMinStepsOfLongKernel = 48;
  constexpr bool kIsLarge = Tiling::kM * Tiling::kNarrowN > 128 * 128;
  const int64_t all_steps = int64_t{divide_up(order.count(), clusters)} * steps;
  return (kIsLarge && (Tiling::kMulticastBlocks > 1 || follows_sibling)) || Tiling::kIsSplitK ||
         Tiling::kSwap || order.rows == 1 || steps <= kMaxStepsOfSmallK ||
         all_steps < kMinStepsOfLongKernel;
}

// `band_rows` is the height, in output rows, of the bands in which TileOrder visits the tiles.
template <class Tiling, class Operand, class Finisher, class Rows = UngroupedRows>
int launch_tiles(const typename Operand::Problem& problem, int band_rows, bool follows_sibling,
                 cudaStream_t stream, Rows rows = {}) {
  constexpr int kClusterRows = Schedule<Tiling, Rows>::kClusterRows;
  constexpr auto kKernel = kernel<Tiling, Operand, Finisher, Rows>;
  const auto [m, n, k] = Operand::extents(problem);
  Parameters<Tiling, Operand, Finisher, Rows> parameters;
  parameters.rows = rows;
  parameters.follows_sibling = follows_sibling;
  parameters.finisher.describe(problem.output.finish);
  ARCHFIT_OPS_TRY(parameters.left.describe(problem));
  int multiprocessors;
  ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
  const int tiles_down = rows.max_tiles(m, kClusterRows);
  const auto columns = TileColumns<Tiling>::partition(n, tiles_down, multiprocessors);
  parameters.order = {tiles_down, columns.all, divide_up(band_rows, kClusterRows)};
  const int narrow_from = columns.wide * Tiling::kN;
  const ShorterBoxes shorter = Tiling::kTwoWidths ? ShorterBoxes{narrow_from, Tiling::kNarrowN}
                                                  : WeightBoxes<Tiling>::at_end_of(n);
  ARCHFIT_OPS_TRY(parameters.weights.describe(problem.w, n, k, shorter, rows.groups));
  if constexpr (Tiling::kSwap) {
    parameters.destination = {{}, problem.output, n, m, false};
  } else {
    ARCHFIT_OPS_TRY(
        parameters.destination.template describe<Tiling>(problem.output, m, n, narrow_from));
  }

  const int clusters = count_clusters<Tiling>(parameters.order.count(), multiprocessors);

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{dim3(clusters * Tiling::kClusterSize),
                            dim3(kThreads),
                            sizeof(typename Tiling::Shared),
                            stream,
                            attributes,
                            0};
  if (Tiling::kClusterSize > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {Tiling::kClusterSize, 1, 1};
  }
  const bool starts_early = gains_from_early_start<Tiling>(parameters.order, clusters,
                                                           parameters.left.steps, follows_sibling);
  if (starts_early && launches_may_overlap()) attributes[config.numAttrs++] = early_start();
  ARCHFIT_OPS_TRY(allow_shared_memory<kKernel>(config.dynamicSmemBytes));
  return cudaLaunchKernelEx(&config, kKernel, parameters);
}

template <class Tiling, class Finisher = NoFinish>
int launch(const LinearProblem& given, int band_rows, cudaStream_t stream) {
  LinearProblem problem = given;
  if (Tiling::kSwap) std::swap(problem.a, problem.w), std::swap(problem.m, problem.n);
  return launch_tiles<Tiling, MatrixOperand<Tiling>, Finisher>(problem, band_rows,
                                                               problem.follows_sibling, stream);
}

template <class Tiling>
int launch(const GroupedProblem& problem, int band_rows, cudaStream_t stream) {
  static_assert(!Tiling::kSwap && !Tiling::kIsSplitK);
  return launch_tiles<Tiling, MatrixOperand<Tiling>, NoFinish>(
      problem.product, band_rows, /*follows_sibling=*/false, stream,
      GroupedRows{problem.boundaries, problem.groups});
}

template <class Tiling, class Finisher = NoFinish>
int launch(const ConvProblem& problem, int band_rows, cudaStream_t stream) {
  return launch_tiles<Tiling, PatchOperand<Tiling>, Finisher>(problem, band_rows,
                                                              /*follows_sibling=*/false, stream);
}

}  // namespace archfit_ops::hopper
