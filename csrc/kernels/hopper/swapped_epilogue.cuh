// The epilogue for swapped operands (kSwap), where the tile holds the transposed output. There are
// few rows to store, so each thread writes its elements straight to global memory.
#pragma once

#include "kernels/hopper/epilogue.cuh"

namespace archfit_ops::hopper {

template <class Tiling>
class SwappedEpilogue {
  static_assert(Tiling::kMmasPerWarpgroup == 1);
  static constexpr int kRowsPerThread = Tiling::kN / 4;

 public:
  struct Tile {
    int row, column;
    RawScaleBias terms[2];
    float row_scales[kRowsPerThread];

    __device__ int row_at(int i) const { return row + i / 2 * 8 + i % 2; }
  };

  __device__ SwappedEpilogue(const Destination& destination, NoFinish, typename Tiling::Shared&,
                             int warpgroup, int warp, int)
      : destination_(destination),
        warp_column_((Tiling::kPingPong ? 0 : warpgroup * Tiling::kWarpgroupRows) +
                     warp * kWarpRows) {}

  __device__ Tile fetch(const TileOrigin& origin) const {
    Tile tile{origin.column + lane() % 4 * 2, origin.row + warp_column_ + lane() / 4};
#pragma unroll
    for (int j = 0; j < 2; ++j)
      tile.terms[j] = RawScaleBias(destination_.output, tile.column + 8 * j, destination_.columns);
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      tile.row_scales[i] = load_row_scale(destination_.output, tile.row_at(i), destination_.rows);
    }
    return tile;
  }

  __device__ __forceinline__ void store(const Tile& tile,
                                        const typename Tiling::Accumulators& acc) {
    with_dtype(destination_.output.dtype, [&](auto tag) {
      auto* out = static_cast<decltype(tag)*>(destination_.output.data);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const ScaleBias terms = tile.terms[j].convert(destination_.output);
#pragma unroll
        for (int i = 0; i < kRowsPerThread; ++i) {
          const int row = tile.row_at(i), column = tile.column + 8 * j;
          if (row >= destination_.rows || column >= destination_.columns) continue;
          round_into(out[int64_t{row} * destination_.columns + column],
                     rescale(acc[0][i / 2 * 4 + j * 2 + i % 2], tile.row_scales[i], terms));
        }
      }
    });
  }

  __device__ void prefetch(const Tile&) {}
  __device__ void share_column_terms(const Tile&) {}
  __device__ void drain() {}

 private:
  const Destination& destination_;
  const int warp_column_;
};

}  // namespace archfit_ops::hopper
