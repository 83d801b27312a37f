// A norm or an activation, then rotation and quantization, in one pass over rows of 16-bit values.
// A row's threads hold it in registers. Its sums are taken in an order that depends on its length
// alone, so neither tuning nor the rest of the batch can change a result.
#pragma once

#include <algorithm>

#include "kernels/absmax.cuh"
#include "kernels/activation.cuh"
#include "kernels/hadamard.cuh"
#include "kernels/halves.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops::fused_rows {

constexpr int kChunks = 4, kMostThreads = 1024;
static_assert(kMostThreads * kChunks * kHalves == kMaxFusedRow);

using Chunk = hadamard::Chunk<kHalves>;
using Share = Chunk[kChunks];

// This thread's place in its row. threadIdx.x runs along a row, and threadIdx.y over rows.
struct Place {
  int64_t row;
  int columns;
  bool has_row;  // threads without one still take part in shuffles and barriers

  __device__ static int column(int chunk) { return (chunk * blockDim.x + threadIdx.x) * kHalves; }
  __device__ bool holds(int chunk) const { return has_row && column(chunk) < columns; }
  __device__ bool any_thread_holds(int chunk) const {
    return chunk * blockDim.x * kHalves < columns;
  }

  __device__ Halves load(const void* matrix, int64_t pitch, int chunk) const {
    const uint16_t* at = static_cast<const uint16_t*>(matrix) + row * pitch + column(chunk);
    return holds(chunk) ? *reinterpret_cast<const Halves*>(at) : Halves{};
  }

  __device__ int64_t offset(int chunk) const { return row * columns + column(chunk); }
};

// Combines the values of a row's threads. Each kUse has its own shared memory, for one call.
template <int kUse, class Value, class Combine>
__device__ __forceinline__ Value across_row(Value value, Combine combine) {
  __shared__ Value of_warp[kMostThreads / 32];
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) {
    const Value other = __shfl_xor_sync(~0u, value, offset);
    if (offset < blockDim.x) value = combine(value, other);
  }
  if (blockDim.x <= 32) return value;
  const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
  Value* own = of_warp + threadIdx.y * warps;
  if (lane == 0) own[threadIdx.x / 32] = value;
  __syncthreads();
  value = lane < warps ? own[lane] : Value{};
#pragma unroll
  for (int offset = 16; offset > 0; offset /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, offset));
  }
  return value;
}

__device__ __forceinline__ void load_both(const FusedRowsProblem& problem, const Place& place,
                                          Halves (&x)[kChunks], Halves (&other)[kChunks]) {
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    x[i] = place.load(problem.x, problem.x_pitch, i);
    if (problem.other) other[i] = place.load(problem.other, problem.other_pitch, i);
  }
}

// activation(x) * other
template <class T>
struct Activate {
  ActivationFunction function;

  __device__ __forceinline__ void operator()(const FusedRowsProblem& problem, const Place& place,
                                             Share& share) const {
    Halves x[kChunks], other[kChunks];
    load_both(problem, place, x, other);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      Floats values = widen<T>(x[i]);
      if (place.any_thread_holds(i)) function.apply(values);
      const Halves result = narrow<T>(values);
      share[i].values = widen<T>(problem.other ? combine<T, true>(result, other[i]) : result);
    }
  }
};

// norm(x + other) * weight + bias
template <class T>
struct Normalize {
  __device__ __forceinline__ void operator()(const FusedRowsProblem& problem, const Place& place,
                                             Share& share) const {
    Halves x[kChunks], other[kChunks];
    load_both(problem, place, x, other);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      share[i].values = widen<T>(problem.other ? combine<T, false>(x[i], other[i]) : x[i]);
    }
    if (problem.norm == Norm::kLayer) subtract_mean(place, share);
    const float factor =
        rsqrtf(mean<1>(place, share, [](float value) { return value * value; }) + problem.eps);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (!place.holds(i)) continue;
      const Halves result = weigh(problem, place, i, share[i].values, factor);
      if (problem.y)
        *reinterpret_cast<Halves*>(static_cast<T*>(problem.y) + place.offset(i)) = result;
      share[i].values = widen<T>(result);
    }
  }

 private:
  template <int kUse, class Term>
  __device__ __forceinline__ static float mean(const Place& place, const Share& share, Term term) {
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunks * kHalves; ++i) {
      sum += term(share[i / kHalves].values.items[i % kHalves]);
    }
    return across_row<kUse>(sum, [](float a, float b) { return a + b; }) / place.columns;
  }

  __device__ __forceinline__ static void subtract_mean(const Place& place, Share& share) {
    const float center = mean<0>(place, share, [](float value) { return value; });
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (float& value : share[i].values.items) value -= place.holds(i) ? center : 0.0f;
    }
  }

  __device__ __forceinline__ static Halves weigh(const FusedRowsProblem& problem,
                                                 const Place& place, int chunk, Floats values,
                                                 float factor) {
    const Halves raw_weights = place.load(problem.weight, 0, chunk);
#pragma unroll
    for (float& value : values.items) value *= factor;
    if (problem.norm == Norm::kRmsRounded) return combine<T, true>(narrow<T>(values), raw_weights);
    const Floats weights = widen<T>(raw_weights);
    const Floats biases = widen<T>(problem.bias ? place.load(problem.bias, 0, chunk) : Halves{});
    const float offset = problem.norm == Norm::kRmsOffset ? 1.0f : 0.0f;
#pragma unroll
    for (int j = 0; j < kHalves; ++j) {
      values.items[j] = fmaf(values.items[j], weights.items[j] + offset, biases.items[j]);
    }
    return narrow<T>(values);
  }
};

// Target keeps the kernels of different targets apart at link time.
template <class Target, class Function>
__global__ void __launch_bounds__(kMostThreads)
    kernel(const FusedRowsProblem problem, const Function function) {
  release_dependent_launch();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const Place place{row, problem.columns, row < problem.rows};
  Share share;
  function(problem, place, share);
  if (problem.q == nullptr) return;

  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (!place.any_thread_holds(i)) continue;
    if (problem.rotate) share[i].rotate(place.column(i), place.columns);
    largest = quantize::float_absmax_bits(largest, share[i].values);
  }
  const quantize::Quantizer quantizer(
      across_row<2>(largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  if (threadIdx.x == 0 && place.has_row) problem.scale[row] = quantizer.scale();
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (!place.holds(i)) continue;
    *reinterpret_cast<Packed<uint32_t, 2>*>(problem.q + place.offset(i)) =
        quantizer.as_words(share[i].values);
  }
}

// Whole warps, or a part of one that holds whole Hadamard blocks.
inline int threads_per_row(int columns) {
  const int needed = divide_up(columns, kChunks * kHalves);
  return needed <= 8 ? 8 : needed <= 16 ? 16 : divide_up(needed, 32) * 32;
}

// Short rows share a block of about `threads`.
template <class Target>
int launch(const FusedRowsProblem& problem, int threads, cudaStream_t stream) {
  const int width = threads_per_row(problem.columns);
  const dim3 block(width, std::max(threads / width, 1));
  const auto run = [&](auto function) {
    kernel<Target>
        <<<divide_up<int64_t>(problem.rows, block.y), block, 0, stream>>>(problem, function);
  };
  const auto run_as = [&](auto tag) {
    using T = decltype(tag);
    if (problem.norm != Norm::kNone) return run(Normalize<T>{});
    run(Activate<T>{ActivationFunction(problem.activation)});
  };
  problem.dtype == Dtype::kFloat16 ? run_as(__half{}) : run_as(__nv_bfloat16{});
  return cudaGetLastError();
}

}  // namespace archfit_ops::fused_rows
