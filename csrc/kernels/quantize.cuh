// Absmax quantization. A short row is read once and held in registers; a long one takes two passes.
#pragma once

#include <algorithm>

#include "kernels/launch.cuh"
#include "kernels/numerics.cuh"

namespace archfit_ops::quantize {

// Magnitudes are compared as bit patterns, where NaN is the largest and so cannot get lost.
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

// The maximum over threadIdx.x. Call it once in a kernel: nothing guards the reuse of its shared
// memory.
__device__ inline uint32_t row_max(uint32_t value) {
  __shared__ uint32_t of_warp[32];
  value = warp_max(value);
  if (blockDim.x == 32) return value;
  const unsigned lane = threadIdx.x % 32;
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

class Quantizer {
 public:
  __device__ explicit Quantizer(uint32_t absmax) : absmax_(absmax) {
    const bool usable = absmax >= kSmallestAbsmaxBits && absmax < kInfinityBits;
    factor_ = __fdiv_rn(127.0f, __uint_as_float(absmax));
    mask_ = usable ? 0xff : 0;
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
      // Adding 1.5 * 2^23 rounds half to even into the low byte, faster than a conversion.
      const float sum = __fadd_rn(__fmul_rn(to_float(vector.items[i]), factor_), 12582912.0f);
      result.items[i] = static_cast<int8_t>(__float_as_uint(sum) & mask_);
    }
    return result;
  }

 private:
  uint32_t absmax_, mask_;
  float factor_;
};

// One row as vectors, of which a thread handles kLoads at a time.
template <class T, int kWidth, int kLoads>
struct Row {
  using Vector = Packed<T, kWidth>;
  struct Batch {
    Vector vectors[kLoads];
  };

  const Vector* x;
  Packed<int8_t, kWidth>* q;
  int64_t length;

  __device__ Row(const QuantizeProblem& problem, int64_t row) : length(problem.columns / kWidth) {
    x = static_cast<const Vector*>(problem.x) + row * length;
    q = reinterpret_cast<Packed<int8_t, kWidth>*>(problem.q) + row * length;
  }

  __device__ int64_t batches() const { return divide_up<int64_t>(length, blockDim.x * kLoads); }

  __device__ static int64_t position(int64_t batch, int load) {
    return (batch * kLoads + load) * blockDim.x + threadIdx.x;
  }

  __device__ Batch load(int64_t batch) const {
    Batch loaded{};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (position(batch, i) < length) loaded.vectors[i] = x[position(batch, i)];
    }
    return loaded;
  }

  __device__ static uint32_t absmax(uint32_t largest, const Batch& loaded) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) largest = absmax_bits(largest, loaded.vectors[i]);
    return largest;
  }

  __device__ void store(int64_t batch, const Batch& loaded, const Quantizer& quantizer) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (position(batch, i) < length) q[position(batch, i)] = quantizer(loaded.vectors[i]);
    }
  }
};

template <class Config, class Row>
__global__ void __launch_bounds__(1024) short_rows(const QuantizeProblem problem) {
  release_dependent_launch();
  const int64_t index = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (index >= problem.rows) return;
  const Row row(problem, index);
  const auto held = row.load(0);
  const bool overflows = Row::position(1, 0) - threadIdx.x < row.length;
  const int64_t batches = overflows ? row.batches() : 1;
  uint32_t largest = Row::absmax(0, held);
#pragma unroll 1
  for (int64_t batch = 1; batch < batches; ++batch) largest = Row::absmax(largest, row.load(batch));

  const Quantizer quantizer(row_max(largest));
  if (threadIdx.x == 0) problem.scale[index] = quantizer.scale();
  row.store(0, held, quantizer);
#pragma unroll 1
  for (int64_t batch = 1; batch < batches; ++batch) row.store(batch, row.load(batch), quantizer);
}

// Each block writes its own maximum, so the workspace needs neither clearing nor atomics.
template <class Config, class Row>
__global__ void __launch_bounds__(Config::kThreads)
    long_rows_absmax(const QuantizeProblem problem, int blocks_per_row) {
  release_dependent_launch();
  const Row row(problem, blockIdx.x / blocks_per_row);
  uint32_t largest = 0;
#pragma unroll 1
  for (int64_t batch = blockIdx.x % blocks_per_row, end = row.batches(); batch < end;
       batch += blocks_per_row) {
    largest = Row::absmax(largest, row.load(batch));
  }
  largest = row_max(largest);
  if (threadIdx.x == 0) problem.workspace[blockIdx.x] = largest;
}

// Reading backwards starts with what the first pass left in L2.
template <class Config, class Row>
__global__ void __launch_bounds__(Config::kThreads)
    long_rows_round(const QuantizeProblem problem, int blocks_per_row) {
  release_dependent_launch();
  const int index = blockIdx.x / blocks_per_row, part = blockIdx.x % blocks_per_row;
  const Row row(problem, index);
  uint32_t largest = 0;
  for (int i = threadIdx.x; i < blocks_per_row; i += blockDim.x) {
    largest = max(largest, problem.workspace[index * blocks_per_row + i]);
  }
  const Quantizer quantizer(row_max(largest));
  if (part == 0 && threadIdx.x == 0) problem.scale[index] = quantizer.scale();
#pragma unroll 1
  for (int64_t step = part, end = row.batches(); step < end; step += blocks_per_row) {
    const int64_t batch = Config::kBackwards ? end - 1 - step : step;
    row.store(batch, row.load(batch), quantizer);
  }
}

// Target keeps the kernels of different targets apart at link time.
template <class Target, int kThreads_, int kLoads, int kBlocksPerMultiprocessor, bool kBackwards_>
struct Config {
  static constexpr int kThreads = kThreads_;
  static constexpr bool kBackwards = kBackwards_;

  static int launch(const QuantizeProblem& problem, cudaStream_t stream) {
    return with_dtype(problem.dtype, [&](auto tag) {
      using T = decltype(tag);
      constexpr int kWidth = 16 / sizeof(T);
      const bool vectors = problem.columns % kWidth == 0 && is_aligned(problem.x, 16);
      return vectors ? launch_as<T, kWidth>(problem, stream) : launch_as<T, 1>(problem, stream);
    });
  }

 private:
  template <class T, int kWidth>
  static cudaError_t launch_as(const QuantizeProblem& problem, cudaStream_t stream) {
    using RowOfT = Row<T, kWidth, kLoads>;
    const int64_t threads_to_hold = divide_up<int64_t>(problem.columns, kWidth * kLoads);
    if (problem.columns <= kMaxShortRow) {
      const int warps = std::clamp<int64_t>(divide_up<int64_t>(threads_to_hold, 32), 1, 32);
      const dim3 block(warps * 32, warps == 1 ? 4 : 1);
      short_rows<Config, RowOfT>
          <<<divide_up<int64_t>(problem.rows, block.y), block, 0, stream>>>(problem);
      return cudaGetLastError();
    }
    int multiprocessors;
    ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
    const int64_t resident =
        std::min<int64_t>(multiprocessors * kBlocksPerMultiprocessor, kQuantizeWorkspace);
    const int blocks_per_row = std::clamp<int64_t>(resident / problem.rows, 1,
                                                   divide_up<int64_t>(threads_to_hold, kThreads));
    const unsigned blocks = problem.rows * blocks_per_row;
    long_rows_absmax<Config, RowOfT><<<blocks, kThreads, 0, stream>>>(problem, blocks_per_row);
    long_rows_round<Config, RowOfT><<<blocks, kThreads, 0, stream>>>(problem, blocks_per_row);
    return cudaGetLastError();
  }
};

}  // namespace archfit_ops::quantize
