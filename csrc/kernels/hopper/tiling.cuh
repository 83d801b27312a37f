// The Hopper kernel's tile configuration, and the layout of its shared memory.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/arch/barrier.h>

#include <algorithm>

#include "kernels/numerics.cuh"
#include "kernels/row_tiles.cuh"

namespace archfit_ops::hopper {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumerWarpgroups = 2;
constexpr int kThreads = (1 + kConsumerWarpgroups) * kWarpgroupThreads;
constexpr int kMmaRows = 64, kMmaDepth = 32, kWarpRows = 16;
constexpr int kMaxAccumulators = 192;  // the accumulators that fit in one thread's registers

__device__ inline int lane() { return threadIdx.x % 32; }

// The first row and column of a block's tile. In a grouped GEMM, its rows belong to `group`, which
// ends before `end_row`.
struct TileOrigin {
  int row, column, end_row, group;
};

// Two consumer warpgroups multiply while a producer warpgroup loads. With kPingPong they take whole
// tiles in turn, so that one's epilogue overlaps the other's main loop. Otherwise they cooperate,
// each taking half the rows of a tile. The blocks of a cluster multicast their shared operand.
//
// kSplitK is the split-K factor, for problems with few tiles. kSwap swaps the operands and computes
// the transpose, for problems with few rows: a tile can be 16 wide but no less than 64 high.
// kMaxStages limits the pipeline's depth, since a kernel that mostly writes is faster with fewer.
//
// With kTwoWidths, the rightmost tiles are 32 columns narrower. A mix of two widths can end exactly
// where the matrix does and give all blocks the same work, which one width seldom can.
template <class Target, int kM_, int kN_, int kK_, int kClusterM_, int kClusterN_, bool kPingPong_,
          int kSplitK_, bool kSwap_, int kMaxStages = 16, bool kTwoWidths_ = false>
struct Tiling {
  static constexpr int kM = kM_, kN = kN_, kK = kK_;
  static constexpr bool kTwoWidths = kTwoWidths_;
  static constexpr int kNarrowN = kTwoWidths ? kN - 32 : kN;
  static constexpr int kClusterM = kClusterM_, kClusterN = kClusterN_;
  static constexpr int kMulticastBlocks = kClusterM * kClusterN;
  static constexpr int kSplitK = kSplitK_;
  static constexpr bool kIsSplitK = kSplitK > 1, kSwap = kSwap_;
  static constexpr int kClusterSize = kMulticastBlocks * kSplitK;
  static constexpr bool kPingPong = kPingPong_;
  static constexpr int kWarpgroupsPerTile = kPingPong ? 1 : kConsumerWarpgroups;
  static constexpr int kTilesAtOnce = kConsumerWarpgroups / kWarpgroupsPerTile;
  static constexpr int kWarpgroupRows = kM / kWarpgroupsPerTile;
  static constexpr int kMmasPerWarpgroup = kWarpgroupRows / kMmaRows,
                       kAccumulators = kMmasPerWarpgroup * kN / 2;
  // The epilogue's subtiles must divide both tile widths. Small ones also leave shared memory for
  // one more pipeline stage.
  static constexpr int kMaxSubtileRowBytes = kTwoWidths ? 64 : 128;
  static constexpr int kStagingBytes = kWarpRows * kMaxSubtileRowBytes;

  static_assert(Target::compute_capability == 90, "WGMMA exists on Hopper alone");
  static_assert(kK == 64 || kK == 128, "a row of a tile is one swizzle span");
  static_assert(kWarpgroupRows % kMmaRows == 0 && kM <= 256 && kN % (kSwap ? 16 : 32) == 0 &&
                kN <= 256);
  static_assert(kMulticastBlocks <= 2, "larger clusters leave multiprocessors idle");
  static_assert(kMulticastBlocks == 1 || !kIsSplitK, "the parts of a sum share no operand");
  static_assert(!kTwoWidths || (kClusterSize == 1 && !kSwap));
  static_assert(kAccumulators <= kMaxAccumulators);

  using Accumulators = uint32_t[kMmasPerWarpgroup][kN / 2];

  struct Stage {
    int8_t a[kM * kK];
    int8_t b[kN * kK];
  };
  struct Staging {
    uint8_t buffers[kConsumerWarpgroups * 4][2][kStagingBytes];
  };
  struct Partial {
    uint4 acc[kIsSplitK ? (kSplitK - 1) * kM * kN / 4 : 1];
    cutlass::arch::ClusterTransactionBarrier arrived;
  };

  static constexpr int kStages =
      std::min<int>(kMaxStages, (Target::max_shared_memory - sizeof(Staging) - sizeof(Partial) -
                                 sizeof(GroupIndex) - kTilesAtOnce * kN * sizeof(ScaleBias) -
                                 2 * kMaxStages * sizeof(uint64_t)) /
                                    sizeof(Stage));
  static_assert(kStages >= 2, "this tile needs more shared memory than the target has");

  struct Shared {
    Stage stages[kStages];
    Staging staging;
    Partial partial;
    ScaleBias columns[kTilesAtOnce][kN];
    cutlass::arch::ClusterTransactionBarrier full[kStages];
    cutlass::arch::ClusterBarrier empty[kStages];
    GroupIndex groups;
  };

  // A position in the circular buffer of stages, with the phase of its barriers.
  struct PipelineState {
    int stage = 0;
    uint32_t phase = 0;

    __device__ void advance() {
      if (++stage == kStages) stage = 0, phase ^= 1;
    }
    __device__ void advance(int steps) {
      phase ^= (stage + steps) / kStages & 1;
      stage = (stage + steps) % kStages;
    }
  };
};

}  // namespace archfit_ops::hopper
