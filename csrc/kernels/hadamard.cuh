// The block Hadamard rotation of a row, spread over the lanes of a warp. docs/int8/ops.md defines
// it, and archfit_ops/_reference.py does the same float operations in the same order.
#pragma once

#include "kernels/numerics.cuh"

namespace archfit_ops::hadamard {

constexpr int kBlock = 64;

// Returns whether the rotation negates this column. Each of the bit pairs (0, 1), (2, 3) and (4, 5)
// of the column's index flips the sign if both of its bits are set.
__device__ constexpr bool flips_sign(int column) {
  const int pairs = column & (column >> 1);
  return (pairs ^ (pairs >> 2) ^ (pairs >> 4)) & 1;
}

// A thread's kItems adjacent values of a row. Consecutive lanes hold the chunks of one 64-column
// block. If kItems is over 2, the row's length must be a multiple of kItems.
template <int kItems>
class Chunk {
 public:
  static constexpr int kLanes = kBlock / kItems;

  Packed<float, kItems> values;

  // Every thread of the warp must call `rotate` and `unrotate` together.
  __device__ void rotate(int column, int columns) {
    const int size = block_size(column, columns);
    normalize(column, size);
    butterflies(column, size);
  }

  __device__ void unrotate(int column, int columns) {
    const int size = block_size(column, columns);
    butterflies(column, size);
    normalize(column, size);
  }

  // Multiplies each value by its column's sign, divided by the square root of the block's size.
  __device__ void normalize(int column, int size) {
    const int levels = 31 - __clz(size);
    const float root = levels % 2 ? 0.70710678f : 1.0f;
    const float factor = __int_as_float(__float_as_int(root) - (levels / 2 << 23));
    // The top bit of i may pair with a bit of `column`, so each half of the chunk has its own sign.
    constexpr int kHalf = kItems / 2;
    const float lower = flips_sign(column) ? -factor : factor;
    const float upper = flips_sign(column + kHalf) ? -factor : factor;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const float signed_factor = i < kHalf ? lower : upper;
      values.items[i] = __fmul_rn(values.items[i], flips_sign(i) ? -signed_factor : signed_factor);
    }
  }

  // The fast Walsh-Hadamard transform: for each stride from 1 up, (a, b) becomes (a + b, a - b).
  template <int kLargest = kBlock>
  __device__ void butterflies(int column, int size) {
    if (kItems > 2 || size > 1) {
#pragma unroll
      for (int stride = 1; stride < kItems; stride *= 2) {
#pragma unroll
        for (int i = 0; i < kItems; ++i) {
          if (i & stride) continue;
          const float a = values.items[i], b = values.items[i + stride];
          values.items[i] = __fadd_rn(a, b);
          values.items[i + stride] = __fsub_rn(a, b);
        }
      }
    }
#pragma unroll
    for (int stride = kItems; stride < kLargest; stride *= 2) {
      // The product with 1 or -1 is exact, so the fused operation rounds as a + b or a - b does.
      const float sign = column & stride ? -1.0f : 1.0f;
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const float other = __shfl_xor_sync(~0u, values.items[i], stride / kItems);
        if (stride < size) values.items[i] = __fmaf_rn(values.items[i], sign, other);
      }
    }
  }

 private:
  // Returns the size of the Hadamard block that holds this column. The columns after the last whole
  // block form blocks of 32, 16, ... 1, as far as they fit. Lanes past the row's end get 1, so that
  // they take no value from a neighbour and stay zero.
  __device__ static int block_size(int column, int columns) {
    return column < columns ? min(1 << (31 - __clz(column ^ columns)), kBlock) : 1;
  }
};

}  // namespace archfit_ops::hadamard
