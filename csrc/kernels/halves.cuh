// Vectors of eight float16 or bfloat16 values, which is what one 16-byte access moves.
#pragma once

#include <type_traits>

#include "kernels/numerics.cuh"

namespace archfit_ops {

// The values are held as 32-bit words, or the compiler would give each a register of its own.
using Halves = Packed<uint32_t, 4>;
using Floats = Packed<float, 8>;
constexpr int kHalves = 8;
template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

__device__ inline uint32_t pack(__half, float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint32_t pack(__nv_bfloat16, float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline float2 unpack(__half, uint32_t word) {
  return __half22float2(reinterpret_cast<const __half2&>(word));
}

__device__ inline float2 unpack(__nv_bfloat16, uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

template <class T>
__device__ __forceinline__ Floats widen(const Halves halves) {
  Floats floats;
#pragma unroll
  for (int i = 0; i < kHalves; i += 2) {
    const float2 pair = unpack(T{}, halves.items[i / 2]);
    floats.items[i] = pair.x, floats.items[i + 1] = pair.y;
  }
  return floats;
}

template <class T>
__device__ __forceinline__ Halves narrow(const Floats& floats) {
  Halves halves;
#pragma unroll
  for (int i = 0; i < kHalves; i += 2) {
    halves.items[i / 2] = pack(T{}, floats.items[i], floats.items[i + 1]);
  }
  return halves;
}

// Returns a * b or a + b elementwise, rounded to T as torch's operators round it.
template <class T, bool kMultiplies>
__device__ __forceinline__ Halves combine(Halves a, const Halves b) {
#pragma unroll
  for (int i = 0; i < kHalves / 2; ++i) {
#if __CUDA_ARCH__ >= 900
    auto& x = reinterpret_cast<PairOf<T>&>(a.items[i]);
    const auto& y = reinterpret_cast<const PairOf<T>&>(b.items[i]);
    x = kMultiplies ? __hmul2_rn(x, y) : __hadd2_rn(x, y);
#else
    const float2 x = unpack(T{}, a.items[i]), y = unpack(T{}, b.items[i]);
    a.items[i] = kMultiplies ? pack(T{}, x.x * y.x, x.y * y.y) : pack(T{}, x.x + y.x, x.y + y.y);
#endif
  }
  return a;
}

}  // namespace archfit_ops
