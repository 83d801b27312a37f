// The rotation of hadamard.cuh, for rows that are spread over quads. Two pieces make a Hadamard
// block, and a row's last piece may be a block by itself.
#pragma once

#include "kernels/hadamard.cuh"
#include "kernels/fused_rows/layout.cuh"

namespace archfit_ops::fused_rows {

// Does a block's last butterfly stage. If `upper` is past the row's end, it is zero and stays zero.
__device__ __forceinline__ void join_pieces(Floats& lower, Floats& upper, bool has_upper) {
  const float kept = has_upper;
#pragma unroll
  for (int i = 0; i < kHalves; ++i) {
    const float a = lower.items[i], b = upper.items[i];
    lower.items[i] = __fadd_rn(a, b), upper.items[i] = __fmaf_rn(a, kept, -b);
  }
}

// Rotates with butterflies, which gives the same bits as quantize_rotated.cu.
template <class T>
__device__ __forceinline__ FloatFragment rotate_exactly(const HalfFragment& raw,
                                                        const ThreadPosition& position) {
  FloatFragment values;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    hadamard::Chunk<kHalves> chunk{widen<T>(raw.items[i])};
    const int column = threadIdx.x % kQuad * kHalves + i % 2 * kPieceColumns;
    chunk.normalize(column, position.has(i | 1) ? hadamard::kBlock : kPieceColumns);
    chunk.template butterflies<kPieceColumns>(column, kPieceColumns);
    values.items[i] = chunk.values;
    if (i % 2) join_pieces(values.items[i - 1], values.items[i], position.has(i));
  }
  return values;
}

#if __CUDA_ARCH__ >= 800

// Issues one m16n8k16 MMA, which accumulates into two adjacent values of each of two pieces.
template <class T>
__device__ __forceinline__ void multiply_add(const uint32_t* lower, const uint32_t* upper,
                                             uint32_t first, uint32_t second, float* lower_sums,
                                             float* upper_sums) {
#define ARCHFIT_OPS_MMA(type)                                                              \
  asm volatile(                                                                            \
      "mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
      : "+f"(lower_sums[0]), "+f"(lower_sums[1]), "+f"(upper_sums[0]), "+f"(upper_sums[1]) \
      : "r"(lower[0]), "r"(upper[0]), "r"(lower[1]), "r"(upper[1]), "r"(first), "r"(second))
  if constexpr (std::is_same_v<T, __half>) {
    ARCHFIT_OPS_MMA("f16");
  } else {
    ARCHFIT_OPS_MMA("bf16");
  }
#undef ARCHFIT_OPS_MMA
}

// Multiplies each piece by the 32 x 32 Hadamard matrix on the tensor cores, in a fifth of
// rotate_exactly's instructions. The sums run in another order, so a float32's last bit can differ.
template <class T>
__device__ __forceinline__ FloatFragment rotate_with_mma(HalfFragment raw,
                                                         const ThreadPosition& position) {
  constexpr uint32_t kFirstSign = 0x8000, kSecondSign = kFirstSign << 16;
  constexpr uint32_t kSigns = kFirstSign | kSecondSign;
  // This is 1 / sqrt(64) in T, twice in one word.
  constexpr uint32_t kEighths = std::is_same_v<T, __half> ? 0x30003000 : 0x3e003e00;
  // An entry is negative if its row and column have an odd number of bits in common. This lane
  // supplies the rows 8 * in_quad + 2 * word + (0, 1), of the columns 8 * (quad / 2) + 2 * tile +
  // quad % 2.
  const uint32_t lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  const uint32_t in_quad = lane % kQuad, quad = lane / kQuad;
  const uint32_t of_lane =
      kEighths ^ (__popc(in_quad & quad / 2) & 1) * kSigns ^ quad % 2 * kSecondSign;
  const auto entries = [&](int word, int tile) {
    // The matrix also includes the sign flips that `flips_sign` gives for a column's bits 0 to 3.
    const uint32_t flips = word % 2 * kSecondSign ^ (word / 2 & in_quad) * kSigns;
    return of_lane ^ flips ^ ((word & tile) == 1 || (word & tile) == 2 ? kSigns : 0);
  };
  FloatFragment values{};
#pragma unroll
  for (int i = 0; i < kPieces; i += 2) {
    Halves &lower = raw.items[i], &upper = raw.items[i + 1];
    Floats &lower_sums = values.items[i], &upper_sums = values.items[i + 1];
#pragma unroll
    for (uint32_t& word : upper.items) word ^= in_quad / 2 * kSigns;  // the flips of bits 4 and 5
#pragma unroll
    for (int word = 0; word < kHalves / 2; word += 2) {
#pragma unroll
      for (int tile = 0; tile < kHalves / 2; ++tile) {
        multiply_add<T>(lower.items + word, upper.items + word, entries(word, tile),
                        entries(word + 1, tile), lower_sums.items + 2 * tile,
                        upper_sums.items + 2 * tile);
      }
    }
    // This is the last stage, as in `join_pieces`. A block of 32 needs 1 / sqrt(32) instead.
    const float kept = position.has(i + 1), gain = position.has(i + 1) ? 1.0f : 1.41421356f;
#pragma unroll
    for (int j = 0; j < kHalves; ++j) {
      const float a = lower_sums.items[j], b = upper_sums.items[j];
      lower_sums.items[j] = fmaf(a, gain, b), upper_sums.items[j] = fmaf(a, kept, -b);
    }
  }
  return values;
}

#else

template <class T>
__device__ __forceinline__ FloatFragment rotate_with_mma(const HalfFragment& raw,
                                                         const ThreadPosition& position) {
  return rotate_exactly<T>(raw, position);
}

#endif

}  // namespace archfit_ops::fused_rows
