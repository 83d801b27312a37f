// Rotates rows and quantizes them in one kernel, so the rotation costs no extra pass over memory.
#include <algorithm>

#include "kernels/absmax.cuh"
#include "kernels/hadamard_chunks.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops {
namespace {

using namespace hadamard;
using quantize::float_absmax_bits;
using quantize::Quantizer;

template <int kItems>
__device__ void store_quantized(int8_t* row, int column, int end, const Quantizer& quantizer,
                                const Packed<float, kItems>& values) {
  if constexpr (kItems > 2) {
    using Words = Packed<uint32_t, kItems / 4>;
    if (column < end) *reinterpret_cast<Words*>(row + column) = quantizer.as_words(values);
  } else {
    store(row, column, end, quantizer(values));
  }
}

// How a block's threads are spread over rows. A warp may span several rows, so that no lanes idle
// on widths such as 576 or 768.
struct Layout {
  static constexpr int kTargetThreads = 128, kMaxRows = 32;

  int threads_per_row, rows_per_block;
};

// Reduces to the maximum within each of a block's rows, with one barrier for each call. It cycles
// through three sets of slots, so one can be cleared while a slow warp still reads another.
class RowMaximum {
 public:
  __device__ explicit RowMaximum(int row_in_block)
      : row_(row_in_block), lanes_(__match_any_sync(~0u, row_in_block)) {
    clear(0);
    __syncthreads();
  }

  __device__ uint32_t operator()(uint32_t value) {
    uint32_t* slot = slots(turn_) + row_;
#if __CUDA_ARCH__ >= 800
    value = __reduce_max_sync(lanes_, value);
    if (threadIdx.x % 32 == __ffs(lanes_) - 1) atomicMax(slot, value);
#else
    atomicMax(slot, value);
#endif
    turn_ = turn_ == 2 ? 0 : turn_ + 1;
    clear(turn_);
    __syncthreads();
    return *slot;
  }

 private:
  __device__ static uint32_t* slots(int turn) {
    __shared__ uint32_t sets[3][Layout::kMaxRows];
    return sets[turn];
  }

  __device__ static void clear(int turn) {
    if (threadIdx.x < Layout::kMaxRows) slots(turn)[threadIdx.x] = 0;
  }

  int row_, turn_ = 0;
  uint32_t lanes_;
};

// The kernel for rows that fit in a block's registers, at kChunks chunks for each thread. A block
// loads its next rows while it computes. Threads with no row still run: shuffles need whole warps.
template <class T, int kItems, int kChunks, int kMaxThreads>
__global__ void __launch_bounds__(kMaxThreads, 1)
    quantize_short_rows(const QuantizeProblem problem, const Layout layout) {
  release_dependent_launch();
  const int row_in_block = threadIdx.x / layout.threads_per_row, columns = problem.columns;
  const int first = threadIdx.x % layout.threads_per_row * kItems;
  const int step = layout.threads_per_row * kItems;
  const uint32_t rows = problem.rows, stride = gridDim.x * layout.rows_per_block;
  const auto end_of = [&](uint32_t row) {
    return row_in_block < layout.rows_per_block && row < rows ? columns : 0;
  };
  RawChunk<T, kItems> loaded[kChunks];
  const auto load_row = [&](uint32_t row) {
    const T* x = static_cast<const T*>(problem.x) + int64_t{row} * columns;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) loaded[i].read(x, first + i * step, end_of(row));
  };

  uint32_t first_row = blockIdx.x * layout.rows_per_block;
  load_row(first_row + row_in_block);
  RowMaximum row_maximum(row_in_block);
#pragma unroll 1
  for (; first_row < rows; first_row += stride) {
    const uint32_t row = first_row + row_in_block;
    Chunk<kItems> chunks[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = loaded[i].widen();
    load_row(row + stride);
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      chunks[i].rotate(first + i * step, columns);
      largest = float_absmax_bits(largest, chunks[i].values);
    }

    const Quantizer quantizer(row_maximum(largest));
    int8_t* q = problem.q + int64_t{row} * columns;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      store_quantized(q, first + i * step, end_of(row), quantizer, chunks[i].values);
    }
    if (first == 0 && end_of(row) > 0) problem.scale[row] = quantizer.scale();
  }
}

// The kernel for rows that do not fit in registers. Each block reads its row twice.
template <class T, int kItems>
__global__ void __launch_bounds__(1024) quantize_long_rows(const QuantizeProblem problem) {
  release_dependent_launch();
  const int columns = problem.columns, first = threadIdx.x * kItems, step = blockDim.x * kItems;
  const T* x = static_cast<const T*>(problem.x) + int64_t{blockIdx.x} * columns;
  int8_t* q = problem.q + int64_t{blockIdx.x} * columns;
  const auto chunk_at = [&](int column) {
    RawChunk<T, kItems> loaded;
    loaded.read(x, column, columns);
    Chunk<kItems> chunk = loaded.widen();
    chunk.rotate(column, columns);
    return chunk.values;
  };
  uint32_t largest = 0;
#pragma unroll 1
  for (int start = 0; start < columns; start += step) {
    largest = float_absmax_bits(largest, chunk_at(start + first));
  }
  const Quantizer quantizer(quantize::row_max(largest));
  if (first == 0) problem.scale[blockIdx.x] = quantizer.scale();
#pragma unroll 1
  for (int start = 0; start < columns; start += step) {
    store_quantized(q, start + first, columns, quantizer, chunk_at(start + first));
  }
}

template <class T, int kItems, int kChunks, int kMaxThreads>
cudaError_t launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  const int needed = divide_up<int>(problem.columns, kBlock * kChunks) * Chunk<kItems>::kLanes;
  if (needed > kMaxThreads) {
    quantize_long_rows<T, kItems><<<problem.rows, 1024, 0, stream>>>(problem);
    return cudaGetLastError();
  }
  const int threads_per_row = std::max(needed, Layout::kTargetThreads / Layout::kMaxRows);
  const Layout layout{threads_per_row, std::max(Layout::kTargetThreads / threads_per_row, 1)};
  const int threads = divide_up(threads_per_row * layout.rows_per_block, 32) * 32;
  int multiprocessors;
  ARCHFIT_OPS_TRY(count_multiprocessors(&multiprocessors));
  const int64_t resident = multiprocessors * (kMaxThreads / threads);
  const int blocks = std::min(divide_up<int64_t>(problem.rows, layout.rows_per_block), resident);
  quantize_short_rows<T, kItems, kChunks, kMaxThreads>
      <<<blocks, threads, 0, stream>>>(problem, layout);
  return cudaGetLastError();
}

}  // namespace

int archfit_ops_quantize_rotated(const QuantizeProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    // These are the largest blocks that do not spill registers, for chunks of 16 and of 32.
    // Spilling would cost about a fifth of the speed.
    constexpr int kThreadsFor16 = sizeof(T) == 2 ? 768 : 512;
    constexpr int kThreadsFor32 = sizeof(T) == 2 ? 896 : 512;
    const auto fits = [&](int items) {
      return problem->columns % items == 0 && is_aligned(problem->x, 16);
    };
    auto launch = launch_quantize<T, 2, 4, 1024>;
    if (fits(16)) launch = launch_quantize<T, 16, 2, kThreadsFor16>;
    if (fits(32)) launch = launch_quantize<T, 32, 1, kThreadsFor32>;
    return launch(*problem, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace archfit_ops
