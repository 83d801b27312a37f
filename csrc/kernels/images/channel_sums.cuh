// A per-channel reduction over pixels, in two kernels and a fixed order, so it is deterministic. In
// the first, each block writes the partial sums of its part of the pixels. The second adds them.
#pragma once

#include "kernels/images/thread_layout.cuh"

namespace archfit_ops::images {

constexpr int kWidth = kBatchNormChannels;
constexpr int kSummingBlocks = 1024;
static_assert(kSummingBlocks * 32 * kWidth * 4 <= kBatchNormWorkspace, "four totals a channel");

// Reduces the threads' totals over the block, and writes them to `parts`, which is [part, channel].
// `Totals` is a struct of a few floats with an `add(other)` method.
template <class Totals>
__device__ __forceinline__ void write_part(const Totals (&own)[kWidth], const Layout& layout,
                                           const ThreadSlice& slice, Totals* parts) {
  __shared__ Totals per_thread[kWidth][kThreads];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) per_thread[j][threadIdx.y * blockDim.x + threadIdx.x] = own[j];
  __syncthreads();
  if (threadIdx.y >= kWidth || slice.is_idle) return;  // a block has at least kWidth rows
  const Totals* column = per_thread[threadIdx.y] + threadIdx.x;
  Totals totals = column[0];
  for (int row = 1; row < blockDim.y; ++row) totals.add(column[row * blockDim.x]);
  parts[(int64_t{slice.part} * layout.vectors + slice.vector) * kWidth + threadIdx.y] = totals;
}

// The second kernel has one block for every kWidth channels, with threadIdx.x as the channel.
constexpr int kFinalizeRows = 64;
inline dim3 finalize_block() { return dim3(kWidth, kFinalizeRows); }
__device__ inline int finalized_channel() { return blockIdx.x * kWidth + threadIdx.x; }

// Adds up all parts, and returns to each thread its channel's totals. Call it once per kernel.
template <class Totals>
__device__ Totals add_parts(const Totals* parts, const Layout& layout) {
  __shared__ Totals per_thread[kFinalizeRows][kWidth];
  Totals totals = Totals::none();
#pragma unroll 8
  for (int part = threadIdx.y; part < layout.all_parts(); part += kFinalizeRows) {
    totals.add(parts[int64_t{part} * layout.vectors * kWidth + finalized_channel()]);
  }
  for (int half = kFinalizeRows / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half)
      per_thread[threadIdx.y][threadIdx.x] = totals;
    __syncthreads();
    if (threadIdx.y < half) totals.add(per_thread[threadIdx.y + half][threadIdx.x]);
  }
  if (threadIdx.y == 0) per_thread[0][threadIdx.x] = totals;
  __syncthreads();
  return per_thread[0][threadIdx.x];
}

}  // namespace archfit_ops::images
