// The epilogue for swapped operands (kSwap), where the tile holds the transposed output. There are
// few rows to store, so each thread writes its elements straight to global memory.
#pragma once

#include "kernels/hopper/epilogue.cuh"

namespace archfit_ops::hopper {

template <class Tiling>
class SwappedEpilogue {
  static_assert(Tiling::kMmasPerGroup == 1);
  static constexpr int kRowsPerThread = Tiling::kN / 4;

 public:
  struct Tile {
    int row, column;
    RawTerms terms[2];
    float row_scales[kRowsPerThread];

    __device__ int row_at(int i) const { return row + i / 2 * 8 + i % 2; }
  };

  __device__ SwappedEpilogue(const Destination& destination, NoFinish, typename Tiling::Shared&,
                             int group, int warp, int)
      : to_(destination),
        warp_column_((Tiling::kPingPong ? 0 : group * Tiling::kGroupRows) + warp * kWarpRows) {}

  __device__ Tile fetch(const Corner& corner) const {
    Tile tile{corner.column + lane() % 4 * 2, corner.row + warp_column_ + lane() / 4};
#pragma unroll
    for (int j = 0; j < 2; ++j)
      tile.terms[j] = RawTerms(to_.output, tile.column + 8 * j, to_.columns);
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      tile.row_scales[i] = load_row_scale(to_.output, tile.row_at(i), to_.rows);
    }
    return tile;
  }

  __device__ __forceinline__ void store(const Tile& tile,
                                        const typename Tiling::Accumulators& sums) {
    with_dtype(to_.output.dtype, [&](auto tag) {
      auto* out = static_cast<decltype(tag)*>(to_.output.data);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const ColumnTerms terms = tile.terms[j].convert(to_.output);
#pragma unroll
        for (int i = 0; i < kRowsPerThread; ++i) {
          const int row = tile.row_at(i), column = tile.column + 8 * j;
          if (row >= to_.rows || column >= to_.columns) continue;
          round_into(out[int64_t{row} * to_.columns + column],
                     rescale(sums[0][i / 2 * 4 + j * 2 + i % 2], tile.row_scales[i], terms));
        }
      }
    });
  }

  __device__ void prefetch(const Tile&) {}
  __device__ void share(const Tile&) {}
  __device__ void drain() {}

 private:
  const Destination& to_;
  const int warp_column_;
};

}  // namespace archfit_ops::hopper
