// Every header of cub includes this one.
#pragma once
#include_next <cub/config.cuh>
#include <cuda/std/limits>

#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))
#define CUB_QUOTIENT_CEILING(a, b) (((a) + (b) - 1) / (b))
#define CUB_ROUND_UP_NEAREST(a, b) (CUB_QUOTIENT_CEILING(a, b) * b)

CUB_NAMESPACE_BEGIN
template <int N>
struct Int2Type {
  enum { VALUE = N };
};

template <typename T>
struct FpLimits {
  __host__ __device__ static constexpr T Max() { return ::cuda::std::numeric_limits<T>::max(); }
  __host__ __device__ static constexpr T Lowest() {
    return ::cuda::std::numeric_limits<T>::lowest();
  }
};

__device__ __forceinline__ unsigned LaneId() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

__device__ __forceinline__ void CTA_SYNC() { __syncthreads(); }
__device__ __forceinline__ void WARP_SYNC(unsigned mask) { __syncwarp(mask); }
CUB_NAMESPACE_END
