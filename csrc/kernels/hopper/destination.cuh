// Stores to the output matrix. Each warp stages a subtile of 16 rows in shared memory, and then
// writes it out with TMA, or with ordinary stores where TMA cannot be used.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/hopper/tensor_map.cuh"
#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

// Returns the width in bytes of the subtiles in which a tile is stored.
template <class Tiling>
__host__ __device__ constexpr int subtile_row_bytes(int element_bytes) {
  return Tiling::kN * element_bytes % 128 == 0 ? Tiling::kMaxSubtileRowBytes : 64;
}

// Returns a byte's offset in a staging buffer, under TMA's 64- or 128-byte swizzle.
template <int kRowBytes>
__device__ int swizzled(int row, int byte) {
  const int offset = row * kRowBytes + byte;
  return offset ^ (offset >> 3 & (kRowBytes - 16));
}

struct Destination {
  CUtensorMap map;
  Output output;
  int rows, columns;
  bool uses_tma;            // whether `map` is valid: TMA needs 16-byte aligned rows
  int first_narrow_column;  // where the narrow tiles start, if tiles have two widths

  template <class Tiling>
  cudaError_t describe(const Output& to, int m, int n, int narrow_from) {
    output = to, rows = m, columns = n, first_narrow_column = narrow_from;
    const int element_bytes = to.dtype == Dtype::kFloat32 ? 4 : to.dtype == Dtype::kInt8 ? 1 : 2;
    uses_tma = int64_t{n} * element_bytes % 16 == 0 && is_aligned(output.data, 16);
    if (!uses_tma) return cudaSuccess;
    return map_matrix(&map, output.data, element_bytes, m, n, kWarpRows,
                      subtile_row_bytes<Tiling>(element_bytes));
  }

  // Writes a staged subtile, except for rows from `end_row` on. TMA clips only at the end of the
  // whole matrix, so a subtile that crosses the end of its group is copied by the warp instead.
  template <class T, int kBytes>
  __device__ __forceinline__ void send(const uint8_t* buffer, int row, int column,
                                       int end_row) const {
    cute::tma_store_fence();
    __syncwarp();
    if (!uses_tma) return copy<T, T, kBytes>(buffer, row, column, end_row);
    const bool crosses_group_end = end_row != rows && row + kWarpRows > end_row;
    if (crosses_group_end) copy<T, uint4, kBytes>(buffer, row, column, end_row);
    if (lane() == 0) {
      if (!crosses_group_end) cute::SM90_TMA_STORE_2D::copy(&map, buffer, column, row);
      // Commit even with no store, because the epilogue counts subtiles by their commit groups.
      cute::tma_store_arrive();
    }
  }

 private:
  template <class T, class Unit, int kBytes>
  __device__ __forceinline__ void copy(const uint8_t* buffer, int row, int column,
                                       int end_row) const {
    constexpr int kUnits = kBytes / sizeof(Unit);
#pragma unroll 1
    for (int i = lane(); i < kWarpRows * kUnits; i += 32) {
      const int r = i / kUnits, byte = i % kUnits * sizeof(Unit), c = column + byte / sizeof(T);
      if (row + r < end_row && c < columns) {
        *reinterpret_cast<Unit*>(static_cast<T*>(output.data) + int64_t{row + r} * columns + c) =
            *reinterpret_cast<const Unit*>(buffer + swizzled<kBytes>(r, byte));
      }
    }
  }
};

}  // namespace archfit_ops::hopper
