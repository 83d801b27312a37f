// The epilogue for float outputs, which scales the accumulators and stores them. The output type is
// chosen at run time, so one kernel serves float32, float16 and bfloat16.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/hopper/finish.cuh"
#include "kernels/hopper/staged_epilogue.cuh"

namespace archfit_ops::hopper {

template <class Tiling, class Finisher>
class Epilogue : public StagedEpilogue<Tiling> {
  using Base = StagedEpilogue<Tiling>;
  using Base::is_inside, Base::staging_, Base::destination_;

 public:
  struct Tile : Base::WarpTile {
    float row_scales[Tiling::kMmasPerWarpgroup][2];
  };

  __device__ Epilogue(const Destination& destination, const Finisher& finisher,
                      typename Tiling::Shared& shared, int warpgroup, int warp, int barrier)
      : Base(destination, shared, warpgroup, warp, barrier), finisher_(finisher) {}

  // Loads a tile's scales and biases. It is called before the tile's main loop, to hide latency.
  __device__ Tile fetch(const TileOrigin& origin) const {
    Tile tile{Base::fetch_terms(origin)};
#pragma unroll
    for (int i = 0; i < Tiling::kMmasPerWarpgroup * 2; ++i) {
      const int row = tile.row + i / 2 * kMmaRows + i % 2 * 8 + lane() / 4;
      tile.row_scales[i / 2][i % 2] = load_row_scale(destination_.output, row, tile.end_row);
    }
    return tile;
  }

  // Prefetches the tile's residual into L2, so that it is there when the main loop ends.
  __device__ void prefetch(const Tile& tile) const {
    if constexpr (Finisher::kFuses) {
      if (!finisher_.has_residual()) return;
      constexpr int kLineColumns = 64, kLines = divide_up(Tiling::kN, kLineColumns);
#pragma unroll 1
      for (int i = lane(); i < Tiling::kMmasPerWarpgroup * kWarpRows * kLines; i += 32) {
        const int own_row = i / kLines, column = tile.column + i % kLines * kLineColumns;
        const int row = tile.row + own_row / kWarpRows * kMmaRows + own_row % kWarpRows;
        if (is_inside(tile, row, column)) {
          finisher_.prefetch(int64_t{row} * destination_.columns + column);
        }
      }
    }
  }

  __device__ void share_column_terms(const Tile& tile) const {
    Base::share_terms([&](int i) { return tile.terms[i].convert(destination_.output); });
  }

  __device__ __forceinline__ void store(const Tile& tile,
                                        const typename Tiling::Accumulators& acc) {
    switch (destination_.output.dtype) {
      case Dtype::kBfloat16:
        return store_as<__nv_bfloat16>(tile, acc);
      case Dtype::kFloat16:
        return store_as<__half>(tile, acc);
      default:
        if constexpr (!Finisher::kFuses) store_as<float>(tile, acc);
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ void store_as(const Tile& tile,
                                           const typename Tiling::Accumulators& acc) {
    constexpr int kBytes = subtile_row_bytes<Tiling>(sizeof(T)), kColumns = kBytes / sizeof(T);
#pragma unroll
    for (int i = 0; i < Tiling::kMmasPerWarpgroup; ++i) {
#pragma unroll
      for (int subtile = 0; subtile < Tiling::kN; subtile += kColumns) {
        const int row = tile.row + i * kMmaRows, column = tile.column + subtile;
        if (!is_inside(tile, row, column)) continue;
        if (subtile >= Tiling::kNarrowN && tile.column >= destination_.first_narrow_column)
          continue;
        uint8_t* buffer = staging_ + (buffer_offset_ ^= Tiling::kStagingBytes);
        if (lane() == 0) cute::tma_store_wait<1>();
        __syncwarp();
#pragma unroll
        for (int j = 0; j < kColumns; j += 16) {
          stage<T, kBytes>(buffer, j, &acc[i][(subtile + j) / 2], tile.row_scales[i], subtile + j);
        }
        if constexpr (Finisher::kFuses) finish<T, kBytes>(buffer, row, column);
        destination_.template send<T, kBytes>(buffer, row, column, tile.end_row);
      }
    }
  }

  // Scales 16 x 16 accumulators into the staging buffer. They start at `column` of the buffer and
  // at `tile_column` of the tile.
  template <class T, int kBytes>
  __device__ __forceinline__ void stage(uint8_t* buffer, int column, const uint32_t* acc,
                                        const float (&row_scales)[2], int tile_column) const {
    float2 pairs[4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto two = Base::terms_from(tile_column + quarter / 2 * 8);
      pairs[quarter] = {rescale(acc[2 * quarter], row_scales[quarter % 2], two.items[0]),
                        rescale(acc[2 * quarter + 1], row_scales[quarter % 2], two.items[1])};
    }
    if constexpr (sizeof(T) == 2) {
      uint8_t* at = buffer + swizzled<kBytes>(lane() % 16, (column + lane() / 16 * 8) * 2);
      const auto rounded = [&](int i) { return finisher_.template round_pair<T>(pairs[i]); };
      cute::SM90_U32x4_STSM_N::copy(rounded(0), rounded(1), rounded(2), rounded(3),
                                    *reinterpret_cast<cute::uint128_t*>(at));
    } else {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const int row = quarter % 2 * 8 + lane() / 4;
        const int byte = (column + quarter / 2 * 8 + lane() % 4 * 2) * 4;
        *reinterpret_cast<float2*>(buffer + swizzled<kBytes>(row, byte)) = pairs[quarter];
      }
    }
  }

  // Applies the finisher to a staged subtile. Lanes take its 16-byte vectors in order, so that
  // their global loads of the residual are coalesced.
  template <class T, int kBytes>
  __device__ __forceinline__ void finish(uint8_t* buffer, int row, int column) const {
    constexpr int kLanesPerRow = kBytes / 16, kRowsAtOnce = 32 / kLanesPerRow;
    const int own_row = lane() / kLanesPerRow, own_column = lane() % kLanesPerRow * kHalves;
    const auto place = [&](int i) {
      const int byte = swizzled<kBytes>(own_row + i * kRowsAtOnce, own_column * sizeof(T));
      return reinterpret_cast<Halves*>(buffer + byte);
    };
    const auto offset = [&](int i) {
      const int r = row + own_row + i * kRowsAtOnce, c = column + own_column;
      return r < destination_.rows && c < destination_.columns
                 ? int64_t{r} * destination_.columns + c
                 : -1;
    };
    __syncwarp();
    finisher_.template apply_to_staged<T, kWarpRows / kRowsAtOnce>(place, offset);
  }

  const Finisher& finisher_;
  int buffer_offset_ = 0;
};

}  // namespace archfit_ops::hopper
