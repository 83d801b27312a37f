// Absmax quantization. A short row is read once and held in registers; a long one takes two passes.
#pragma once

#include <algorithm>

#include "kernels/absmax.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops::quantize {

// A view of one row as vectors. A batch is kLoads vectors for each thread of the block.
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

// The second pass. With kBackwards it starts at the row's end, which the first pass left in L2.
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

// The Target parameter gives each target's kernels their own symbols, so they link side by side.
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
