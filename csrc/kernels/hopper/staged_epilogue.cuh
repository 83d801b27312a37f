// The base of the epilogues that stage a tile in shared memory. Each warp stages its own 16 rows,
// so that needs no barrier between warps. The warps share the columns' scales and biases, which the
// code calls their "terms".
#pragma once

#include "kernels/hopper/destination.cuh"

namespace archfit_ops::hopper {

template <class Tiling>
class StagedEpilogue {
 public:
  // Waits for the TMA stores, which read shared memory and so must end before the block does.
  __device__ void drain() const {
    if (lane() == 0) cute::tma_store_wait<0>();
  }

 protected:
  static constexpr int kTileThreads = Tiling::kWarpgroupsPerTile * kWarpgroupThreads;
  static constexpr int kColumnsPerThread = divide_up(Tiling::kN, kTileThreads);

  // The origin of this warp's rows, and the scales and biases that this thread loads for the tile.
  struct WarpTile : TileOrigin {
    RawScaleBias terms[kColumnsPerThread];
  };

  __device__ StagedEpilogue(const Destination& destination, typename Tiling::Shared& shared,
                            int warpgroup, int warp, int barrier)
      : destination_(destination),
        staging_(shared.staging.buffers[warpgroup * 4 + warp][0]),
        columns_(shared.columns[Tiling::kPingPong ? warpgroup : 0]),
        warp_row_((Tiling::kPingPong ? 0 : warpgroup * Tiling::kWarpgroupRows) + warp * kWarpRows),
        barrier_(barrier) {}

  __device__ static int own_column(int i) { return threadIdx.x % kTileThreads + i * kTileThreads; }

  __device__ WarpTile fetch_terms(const TileOrigin& origin) const {
    WarpTile tile{origin};
    tile.row += warp_row_;
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      tile.terms[i] = RawScaleBias(destination_.output, tile.column + own_column(i),
                                   destination_.columns, tile.group);
    }
    return tile;
  }

  // Writes `terms_of(i)` for each of this thread's columns to shared memory, for the whole tile.
  template <class TermsOf>
  __device__ __forceinline__ void share_terms(TermsOf terms_of) const {
    // Wait until every thread has read the previous tile's terms.
    cutlass::arch::NamedBarrier::sync(kTileThreads, barrier_);
#pragma unroll
    for (int i = 0; i < kColumnsPerThread; ++i) {
      if (own_column(i) < Tiling::kN) columns_[own_column(i)] = terms_of(i);
    }
    cutlass::arch::NamedBarrier::sync(kTileThreads, barrier_);
  }

  // Returns the terms of this thread's two columns among the eight that start at `column`. In each
  // 8 x 8 block of WGMMA's accumulators, a thread holds two adjacent columns of one row.
  __device__ Packed<ScaleBias, 2> terms_from(int column) const {
    return reinterpret_cast<const Packed<ScaleBias, 2>*>(columns_ + column)[lane() % 4];
  }

  __device__ bool is_inside(const TileOrigin& tile, int row, int column) const {
    return row < tile.end_row && column < destination_.columns;
  }

  const Destination& destination_;
  uint8_t* const staging_;

 private:
  ScaleBias* const columns_;
  const int warp_row_, barrier_;
};

}  // namespace archfit_ops::hopper
