// The persistent, warp-specialised kernel behind both the matmul and the convolution. One producer
// warpgroup loads operands with TMA, and two consumer warpgroups multiply with WGMMA and run the
// epilogue. It is built from CUTLASS's primitives; docs/int8/kernels.md says why.
#pragma once

#include "kernels/hopper/tiling.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/int8_epilogue.cuh"
#include "kernels/hopper/wgmma.cuh"
#include "kernels/hopper/operands.cuh"
#include "kernels/hopper/schedule.cuh"
#include "kernels/hopper/split_k.cuh"
#include "kernels/hopper/swapped_epilogue.cuh"

namespace archfit_ops::hopper {

template <class Tiling, class Operand, class Finisher, class Rows>
struct Parameters {
  Operand left;
  WeightBoxes<Tiling> weights;
  Destination destination;
  Finisher finisher;
  Rows rows;
  TileOrder order;  // for a grouped GEMM, its row count is an upper bound
  bool follows_sibling;
};

template <class Tiling, class Finisher>
using EpilogueFor = std::conditional_t<
    std::is_same_v<Finisher, Requantize>, Int8Epilogue<Tiling>,
    std::conditional_t<Tiling::kSwap, SwappedEpilogue<Tiling>, Epilogue<Tiling, Finisher>>>;

// The producer's loop: fills the pipeline's stages with the operands of this block's tiles.
template <class Tiling, class Operand, class Finisher, class Rows>
__device__ void produce(const Parameters<Tiling, Operand, Finisher, Rows>& parameters,
                        const Schedule<Tiling, Rows>& schedule, typename Tiling::Shared& shared) {
  // Each block of a cluster loads its slice of the shared operand, and multicasts it.
  const int a_part = schedule.rank_n() * (Tiling::kM / Tiling::kClusterN);
  const int b_part = schedule.rank_m() * (Tiling::kN / Tiling::kClusterM);
  const auto [skipped, steps] = schedule.k_range(parameters.left.steps);
  const uint64_t a_hint = cache_hint(parameters.order.columns == 1);
  const uint64_t b_hint = cache_hint(parameters.order.rows == 1);
  // If a stage would receive the same weights on every pass through the pipeline, they are loaded
  // only on the first pass.
  const bool weights_repeat = !Tiling::kIsSplitK && !Rows::kIsGrouped &&
                              parameters.order.columns == 1 && Tiling::kStages % steps == 0;
  bool has_weights = false;

  typename Tiling::PipelineState pipeline;
  for (int tile = schedule.first(); tile < schedule.order.count(); tile += schedule.step()) {
    const TileOrigin origin = schedule.origin(tile);
    const int weight_row = origin.group * parameters.destination.columns + origin.column + b_part;
    const CUtensorMap* weights = parameters.weights.map_at(origin.column + b_part);
    const int a_bytes = parameters.left.bytes_at(origin.row);
    const int b_bytes = parameters.weights.bytes_at(origin.column);
    typename Operand::Cursor cursor(parameters.left, origin.row + a_part);
    for (int step = 0; step < skipped; ++step) cursor.advance();
    for (int step = 0; step < steps; ++step, cursor.advance(), pipeline.advance()) {
      auto& stage = shared.stages[pipeline.stage];
      auto* full = reinterpret_cast<uint64_t*>(&shared.full[pipeline.stage]);
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      has_weights |= weights_repeat && pipeline.phase == 1;
      shared.full[pipeline.stage].arrive_and_expect_tx(has_weights ? a_bytes : a_bytes + b_bytes);
      cursor.load(full, stage.a + a_part * Tiling::kK, a_hint);
      if (has_weights) continue;
      WeightBoxes<Tiling>::load(weights, full, stage.b + b_part * Tiling::kK, weight_row,
                                cursor.weight_column(), b_hint);
    }
  }
  if constexpr (Tiling::kMulticastBlocks > 1) {
    // The block must not exit while the other block of its cluster can still signal its barriers.
    for (int i = 0; i < Tiling::kStages; ++i, pipeline.advance()) {
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    }
  }
}

// Prefetches the block's first weights into L2, since the real loads must wait for the block's
// set-up and for the previous kernel. It pays only with a single row of tiles: otherwise many
// blocks would prefetch the same weights.
template <class Tiling, class Operand, class Finisher>
__device__ void prefetch_weights(
    const Parameters<Tiling, Operand, Finisher, UngroupedRows>& parameters) {
  using BlockSchedule = Schedule<Tiling, UngroupedRows>;
  constexpr int kSteps = 4;
  if (Tiling::kMulticastBlocks > 1 || parameters.order.rows > 1) return;
  const auto [skipped, steps] = BlockSchedule::k_range(parameters.left.steps);
#pragma unroll 1
  for (int step = skipped; step < skipped + min(steps, kSteps); ++step) {
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&parameters.weights.whole, step * Tiling::kK,
                                           BlockSchedule::first() * Tiling::kN);
  }
}

// Tells every producer that fills this stage that the calling warp has finished reading it.
template <class Tiling>
__device__ void release(typename Tiling::Shared& shared, int stage) {
  if constexpr (Tiling::kMulticastBlocks == 1) {
    if (lane() == 0) shared.empty[stage].arrive();
  } else {
    shared.empty[stage].arrive(lane(), lane() < Tiling::kMulticastBlocks);
  }
}

// Issues a tile's WGMMAs, one pipeline stage for each step along K. Returns the last stage, which
// is not yet released because its WGMMAs are still in flight.
template <class Tiling, int kN>
__device__ __forceinline__ int main_loop(typename Tiling::Shared& shared,
                                         typename Tiling::PipelineState& pipeline, int steps,
                                         int first_row, typename Tiling::Accumulators& acc) {
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, pipeline.advance()) {
    shared.full[pipeline.stage].wait(pipeline.phase);
    issue_mmas<Tiling, kN>(shared.stages[pipeline.stage], first_row, acc);
    cute::warpgroup_wait<1>();
    if (step > 0) release<Tiling>(shared, previous);
    previous = pipeline.stage;
  }
  return previous;
}

// A consumer warpgroup's loop: runs the main loop and the epilogue for each of its tiles.
template <class Tiling, class Operand, class Finisher, class Rows>
__device__ __forceinline__ void consume(
    const Parameters<Tiling, Operand, Finisher, Rows>& parameters,
    const Schedule<Tiling, Rows>& schedule, typename Tiling::Shared& shared, int warpgroup,
    int warp) {
  using cutlass::arch::NamedBarrier;
  constexpr int kTurnBarrier = 0, kEpilogueBarrier = kConsumerWarpgroups;
  const int steps = schedule.k_range(parameters.left.steps).y, tiles = schedule.order.count();
  const int turn = Tiling::kPingPong ? warpgroup : 0;
  const int first_row = Tiling::kPingPong ? 0 : warpgroup * Tiling::kWarpgroupRows;
  EpilogueFor<Tiling, Finisher> epilogue(parameters.destination, parameters.finisher, shared,
                                         warpgroup, warp, kEpilogueBarrier + turn);

  typename Tiling::PipelineState pipeline;
  pipeline.advance(turn * steps);
  const int first = schedule.first() + turn * schedule.step();
  const int stride = Tiling::kTilesAtOnce * schedule.step();
  if (first >= tiles) return;
  // The next tile's scales load during this tile's main loop, unless the accumulators leave no
  // registers for them. A grouped GEMM always loads ahead, because finding a tile's group is slow.
  constexpr bool kFetchesAhead = Tiling::kAccumulators < kMaxAccumulators || Rows::kIsGrouped;
  auto upcoming = epilogue.fetch(schedule.origin(first));
  for (int tile = first; tile < tiles; tile += stride) {
    const auto current = kFetchesAhead ? upcoming : epilogue.fetch(schedule.origin(tile));
    if (kFetchesAhead && tile + stride < tiles) {
      upcoming = epilogue.fetch(schedule.origin(tile + stride));
    }
    // The first WGMMA could overwrite uninitialised accumulators, but CUDA 12 would then serialise
    // the WGMMAs.
    typename Tiling::Accumulators acc = {};
    fence_accumulators(acc);
    // In ping-pong, wait for this warpgroup's turn. An mbarrier's phase is only one bit, so a
    // warpgroup that waited on a stage too early could mistake an older phase for its own.
    if (Tiling::kPingPong && tile != schedule.first()) {
      NamedBarrier::sync(kConsumerWarpgroups * kWarpgroupThreads, kTurnBarrier + warpgroup);
    }

    epilogue.prefetch(current);
    const int previous =
        schedule.is_narrow(tile)
            ? main_loop<Tiling, Tiling::kNarrowN>(shared, pipeline, steps, first_row, acc)
            : main_loop<Tiling, Tiling::kN>(shared, pipeline, steps, first_row, acc);
    if (Tiling::kPingPong) {
      if (tile + schedule.step() < tiles) {
        NamedBarrier::arrive(kConsumerWarpgroups * kWarpgroupThreads, kTurnBarrier + 1 - warpgroup);
      }
      pipeline.advance(steps);
    }
    epilogue.share_column_terms(current);
    cute::warpgroup_wait<0>();
    fence_accumulators(acc);
    release<Tiling>(shared, previous);
    if constexpr (Tiling::kIsSplitK) {
      const PartialSums<Tiling> partial{shared.partial};
      if (schedule.part() > 0) return partial.send(acc, schedule.part());
      partial.add_to(acc);
    }
    epilogue.store(current, acc);
  }
  epilogue.drain();
}

template <class Tiling, class Operand, class Finisher, class Rows>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ Parameters<Tiling, Operand, Finisher, Rows> parameters) {
  extern __shared__ __align__(1024) uint8_t hopper_memory[];
  auto& shared = *reinterpret_cast<typename Tiling::Shared*>(hopper_memory);
  const int warp = cutlass::canonical_warp_idx_sync();

  if (threadIdx.x == 0) {
    if constexpr (std::is_same_v<Operand, MatrixOperand<Tiling>> && !Rows::kIsGrouped) {
      prefetch_weights<Tiling>(parameters);
    }
    parameters.left.prefetch();
    parameters.weights.prefetch();
    if (parameters.destination.uses_tma) cute::prefetch_tma_descriptor(&parameters.destination.map);
  } else if (warp == 1 && lane() < Tiling::kStages) {
    shared.full[lane()].init(1);
    shared.empty[lane()].init(4 * Tiling::kWarpgroupsPerTile * Tiling::kMulticastBlocks);
    if (Tiling::kIsSplitK && lane() == 0) shared.partial.arrived.init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if constexpr (Tiling::kClusterSize > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }
  // With programmatic dependent launch, the code above may overlap the previous kernel: it reads
  // and writes no tensor. After a sibling there is no need to wait, because the sibling lets this
  // kernel start only after its own wait, when their shared inputs are complete.
  if (!parameters.follows_sibling) wait_for_previous_kernel();
  release_dependent_launch();
  using BlockSchedule = Schedule<Tiling, Rows>;
  const int rows = parameters.destination.rows;
  const BlockSchedule schedule{
      parameters.rows.prepare(parameters.order, rows, BlockSchedule::kClusterRows, shared.groups),
      parameters.destination.first_narrow_column / Tiling::kN, parameters.rows, rows,
      shared.groups};

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0 && cute::elect_one_sync()) produce(parameters, schedule, shared);
    // The next kernel waits only for this one, so one block stays until the sibling has ended too.
    if (warp == 1 && blockIdx.x == 0 && parameters.follows_sibling) wait_for_previous_kernel();
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    consume(parameters, schedule, shared, warp / 4 - 1, warp % 4);
  }
}

}  // namespace archfit_ops::hopper
