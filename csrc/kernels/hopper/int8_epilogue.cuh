// The epilogue for int8 outputs. A warp's whole share of a tile fits in its staging buffers, so the
// residual is copied there during the main loop, and each result overwrites its residual.
#pragma once

#include "kernels/hopper/staged_epilogue.cuh"
#include "kernels/static_scales.cuh"

namespace archfit_ops::hopper {

// The finisher tag that selects Int8Epilogue. It has no state: the destination holds all of it.
struct Requantize {
  void describe(const Finish&) {}
};

template <class Tiling>
class Int8Epilogue : public StagedEpilogue<Tiling> {
  using Base = StagedEpilogue<Tiling>;
  using Base::is_inside, Base::staging_, Base::destination_;
  static constexpr int kBytes = subtile_row_bytes<Tiling>(1), kSubtileBytes = kWarpRows * kBytes;
  static constexpr int kSubtilesAcross = Tiling::kN / kBytes;
  static constexpr int kSubtiles = Tiling::kMmasPerWarpgroup * kSubtilesAcross;
  static_assert(Tiling::kN % 64 == 0 && kSubtiles * kSubtileBytes <= 2 * Tiling::kStagingBytes);

 public:
  struct Tile : Base::WarpTile {
    RawNorm norms[Base::kColumnsPerThread];
  };

  __device__ Int8Epilogue(const Destination& destination, const Requantize&,
                          typename Tiling::Shared& shared, int warpgroup, int warp, int barrier)
      : Base(destination, shared, warpgroup, warp, barrier), requantizer_(destination.output) {}

  // Loads a tile's per-column parameters, and prefetches its residual into L2. It is called ahead
  // of the tile, to hide latency.
  __device__ Tile fetch(const TileOrigin& origin) const {
    Tile tile{Base::fetch_terms(origin)};
#pragma unroll
    for (int i = 0; i < Base::kColumnsPerThread; ++i) {
      tile.norms[i] = RawNorm(destination_.output.finish.norm, tile.column + Base::own_column(i),
                              destination_.columns);
    }
    if (residual() != nullptr) {
      for_residual<kBytes>(tile, [](uint8_t*, const int8_t* from) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
      });
    }
    return tile;
  }

  // Starts copying the residual to shared memory. It is called before the tile's main loop.
  __device__ void prefetch(const Tile& tile) const {
    if (residual() == nullptr) return;
    wait_for_staging();
    if (destination_.uses_tma) {
      for_residual<16>(tile, [](uint8_t* to, const int8_t* from) {
        asm volatile(
            "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
            "l"(from)
            : "memory");
      });
    } else {
      for_residual<1>(tile, [](uint8_t* to, const int8_t* from) { *to = *from; });
    }
  }

  __device__ void share_column_terms(const Tile& tile) const {
    Base::share_terms([&](int i) {
      return requantizer_.fold(tile.terms[i].convert(destination_.output), tile.norms[i],
                               destination_.output.finish.norm);
    });
  }

  __device__ __forceinline__ void store(const Tile& tile,
                                        const typename Tiling::Accumulators& acc) {
    if (residual() == nullptr) {
      wait_for_staging();
      return store_subtiles<false>(tile, acc);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    store_subtiles<true>(tile, acc);
  }

 private:
  __device__ const int8_t* residual() const {
    return static_cast<const int8_t*>(destination_.output.finish.residual);
  }

  __device__ void wait_for_staging() const {
    Base::drain();
    __syncwarp();
  }

  // Calls visit(shared address, global address) for each run of kRun bytes in the warp's part of
  // the residual. The runs are divided among the lanes.
  template <int kRun, class Visit>
  __device__ __forceinline__ void for_residual(const Tile& tile, Visit visit) const {
#pragma unroll(kRun == 1 ? 1 : 8)
    for (int first = 0; first < kSubtiles * kSubtileBytes; first += 32 * kRun) {
      const unsigned byte = first + lane() * kRun;
      const int subtile = byte / kSubtileBytes, r = byte / kBytes % kWarpRows, c = byte % kBytes;
      const int row = tile.row + subtile / kSubtilesAcross * kMmaRows + r;
      const int column = tile.column + subtile % kSubtilesAcross * kBytes + c;
      if (subtile < kSubtiles && is_inside(tile, row, column)) {
        visit(staging_ + subtile * kSubtileBytes + swizzled<kBytes>(r, c),
              residual() + int64_t{row} * destination_.columns + column);
      }
    }
  }

  template <bool kAdds>
  __device__ __forceinline__ void store_subtiles(const Tile& tile,
                                                 const typename Tiling::Accumulators& acc) const {
#pragma unroll
    for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const int down = subtile / kSubtilesAcross, across = subtile % kSubtilesAcross * kBytes;
      const int row = tile.row + down * kMmaRows, column = tile.column + across;
      if (!is_inside(tile, row, column)) continue;
      uint8_t* buffer = staging_ + subtile * kSubtileBytes;
#pragma unroll
      for (int j = 0; j < kBytes; j += kStagedColumns) {
        stage<kAdds>(buffer, j, &acc[down][(across + j) / 2], across + j);
      }
      destination_.template send<int8_t, kBytes>(buffer, row, column, tile.end_row);
    }
  }

  // `stage` handles this many columns at a time, and does all its loads before any store. The
  // compiler could not reorder them itself, since it must assume that they alias.
  static constexpr int kStagedColumns = 32, kPairs = kStagedColumns / 4;

  template <bool kAdds>
  __device__ __forceinline__ void stage(uint8_t* buffer, int column, const uint32_t* acc,
                                        int tile_column) const {
    const auto place = [&](int i) {
      const int byte = column + i / 2 * 8 + lane() % 4 * 2;
      return reinterpret_cast<uint16_t*>(buffer + swizzled<kBytes>(i % 2 * 8 + lane() / 4, byte));
    };
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto two = Base::terms_from(tile_column + i / 2 * 8);
      const uint32_t residuals = kAdds ? *place(i) : 0;
      const auto result = [&](int j) {
        return kAdds ? requantizer_(acc[2 * i + j], two.items[j], byte_to_float(residuals, j))
                     : requantizer_(acc[2 * i + j], two.items[j]);
      };
      pairs[i] = __byte_perm(result(0), result(1), 0x40);
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) *place(i) = pairs[i];
  }

  const Requantizer requantizer_;
};

}  // namespace archfit_ops::hopper
