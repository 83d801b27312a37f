// Helpers shared by the quantizers: finding a row's largest magnitude, and scaling by it to int8.
#pragma once

#include "kernels/numerics.cuh"

namespace archfit_ops::quantize {

// Magnitudes are compared as bit patterns. NaN is then the largest, so it always propagates.
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kSmallestAbsmaxBits = (127 - 120) << 23;

template <class T, int kWidth>
__device__ uint32_t absmax_bits(uint32_t largest, const Packed<T, kWidth>& vector) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    largest = max(largest, __float_as_uint(to_float(vector.items[i])) & 0x7fffffff);
  }
  return largest;
}

// Does what absmax_bits does for floats, NaN included, in half the instructions on sm_80 and later.
template <int kItems>
__device__ uint32_t float_absmax_bits(uint32_t largest, const Packed<float, kItems>& chunk) {
#if __CUDA_ARCH__ >= 800
  float value = __uint_as_float(largest);
#pragma unroll
  for (float item : chunk.items) asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(fabsf(item)));
  return __float_as_uint(value);
#else
  return absmax_bits(largest, chunk);
#endif
}

__device__ inline uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int offset = 16; offset > 0; offset /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, offset));
  }
  return value;
#endif
}

// Returns the maximum over threadIdx.x. Call it only once in a kernel, because no barrier guards
// the reuse of its shared memory.
__device__ inline uint32_t row_max(uint32_t value) {
  __shared__ uint32_t per_warp[32];
  value = warp_max(value);
  if (blockDim.x == 32) return value;
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) per_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(lane < blockDim.x / 32 ? per_warp[lane] : 0);
}

// Maps [-absmax, absmax] to [-127, 127]. If absmax is tiny or not finite, every value becomes 0,
// and the scale is 0 or NaN respectively.
class Quantizer {
 public:
  __device__ explicit Quantizer(uint32_t absmax) : absmax_(absmax) {
    const bool usable = absmax >= kSmallestAbsmaxBits && absmax < kInfinityBits;
    factor_ = __fdiv_rn(127.0f, __uint_as_float(absmax));
    mask_ = usable ? ~0u : 0;
  }

  __device__ float scale() const {
    if (absmax_ >= kInfinityBits) return __uint_as_float(0x7fc00000);
    return mask_ ? __fdiv_rn(__uint_as_float(absmax_), 127.0f) : 0.0f;
  }

  template <class T, int kWidth>
  __device__ Packed<int8_t, kWidth> operator()(const Packed<T, kWidth>& vector) const {
    Packed<int8_t, kWidth> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      result.items[i] = static_cast<int8_t>(round_to_low_byte(to_float(vector.items[i])) & mask_);
    }
    return result;
  }

  // Returns the same bytes as operator(), packed four to a word, which takes fewer instructions.
  template <int kWidth>
  __device__ Packed<uint32_t, kWidth / 4> as_words(const Packed<float, kWidth>& vector) const {
    const auto rounded = [&](int i) { return round_to_low_byte(vector.items[i]); };
    Packed<uint32_t, kWidth / 4> words;
#pragma unroll
    for (int i = 0; i < kWidth; i += 4) {
      const uint32_t low = __byte_perm(rounded(i), rounded(i + 1), 0x40);
      const uint32_t high = __byte_perm(rounded(i + 2), rounded(i + 3), 0x40);
      words.items[i / 4] = __byte_perm(low, high, 0x5410) & mask_;
    }
    return words;
  }

 private:
  // Adding 1.5 * 2^23 rounds half to even into the low byte, faster than a conversion.
  __device__ uint32_t round_to_low_byte(float value) const {
    return __float_as_uint(__fadd_rn(__fmul_rn(value, factor_), 12582912.0f));
  }

  uint32_t absmax_, mask_;
  float factor_;
};

}  // namespace archfit_ops::quantize
