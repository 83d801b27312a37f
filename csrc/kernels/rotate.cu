// Quantizes rows after rotating them, in one pass over memory, and undoes both.
#include <algorithm>
#include <type_traits>

#include "kernels/absmax.cuh"
#include "kernels/hadamard.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops {
namespace {

using hadamard::Chunk;
using quantize::Quantizer;

// The items from `column` on, and zeros beyond `end`. Chunks of two may be misaligned or cut short.
template <int kItems, class T>
__device__ Packed<T, kItems> load(const T* row, int column, int end) {
  Packed<T, kItems> loaded{};
  if constexpr (kItems > 2) {
    if (column < end) loaded = *reinterpret_cast<const Packed<T, kItems>*>(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (column + i < end) loaded.items[i] = row[column + i];
    }
  }
  return loaded;
}

template <int kItems, class T>
__device__ void store(T* row, int column, int end, const Packed<T, kItems>& chunk) {
  if constexpr (kItems > 2) {
    if (column < end) *reinterpret_cast<Packed<T, kItems>*>(row + column) = chunk;
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (column + i < end) row[column + i] = chunk.items[i];
    }
  }
}

template <class T, int kItems>
__device__ Packed<float, kItems> to_floats(const Packed<T, kItems>& chunk) {
  Packed<float, kItems> floats;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // one instruction an item instead of two
      const uint32_t pair = reinterpret_cast<const uint32_t*>(chunk.items)[i / 2];
      floats.items[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      floats.items[i] = to_float(chunk.items[i]);
    }
  }
  return floats;
}

// Keeps NaN, as quantize::absmax_bits does, in half the instructions where the GPU can.
template <int kItems>
__device__ uint32_t absmax_bits(uint32_t largest, const Packed<float, kItems>& chunk) {
#if __CUDA_ARCH__ >= 800
  float value = __uint_as_float(largest);
#pragma unroll
  for (float item : chunk.items) asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(fabsf(item)));
  return __float_as_uint(value);
#else
  return quantize::absmax_bits(largest, chunk);
#endif
}

// How a block's threads are spread over rows. A warp may span several rows, so that no lanes idle
// on widths such as 576 or 768.
struct Layout {
  static constexpr int kUsualThreads = 128, kMostThreads = 1024, kMostRows = 32;

  int threads_per_row, rows_per_block;
  int prefetch_distance;  // in rows; 0 for none
};

// The maximum over the threads of each row. Call it once in a kernel.
__device__ inline uint32_t max_of_row(uint32_t value, int row_in_block) {
  __shared__ uint32_t of_row[Layout::kMostRows];
  if (threadIdx.x < Layout::kMostRows) of_row[threadIdx.x] = 0;
  __syncthreads();
  const int first = __shfl_sync(~0u, row_in_block, 0), last = __shfl_sync(~0u, row_in_block, 31);
#pragma unroll 1
  for (int row = first; row <= last; ++row) {
    const uint32_t of_warp = quantize::warp_max(row == row_in_block ? value : 0);
    if (threadIdx.x % 32 == 0) atomicMax(&of_row[row], of_warp);
  }
  __syncthreads();
  return of_row[row_in_block];
}

__device__ inline void prefetch(const void* start, int64_t bytes) {
#pragma unroll 1
  for (int64_t offset = threadIdx.x * 64; offset < bytes; offset += blockDim.x * 64) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(start) + offset));
  }
}

// Each thread holds kChunks chunks in registers. What a longer row has beyond them is read twice.
// Threads without a row take part with zeros, since shuffles need the whole warp.
template <class T, int kItems, int kChunks>
__global__ void __launch_bounds__(Layout::kMostThreads)
    quantize_rows(const QuantizeProblem problem, const Layout layout) {
  release_dependent_launch();
  const int row_in_block = threadIdx.x / layout.threads_per_row;
  const int64_t row = int64_t{blockIdx.x} * layout.rows_per_block + row_in_block;
  const bool has_row = row_in_block < layout.rows_per_block && row < problem.rows;
  const int columns = problem.columns, end = has_row ? columns : 0;
  const T* x = static_cast<const T*>(problem.x) + row * columns;
  int8_t* q = problem.q + row * columns;
  const int first = threadIdx.x % layout.threads_per_row * kItems;
  const int step = layout.threads_per_row * kItems;

  const auto rotated = [&](const Packed<T, kItems>& loaded, int column) {
    Chunk<kItems> chunk;
    chunk.values = to_floats(loaded);
    chunk.rotate(column, columns);
    return chunk.values;
  };

  uint32_t largest = 0;
#pragma unroll 1
  for (int start = kChunks * step; start < columns; start += step) {
    largest = absmax_bits(largest, rotated(load<kItems>(x, start + first, end), start + first));
  }
  Packed<T, kItems> loaded[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) loaded[i] = load<kItems>(x, first + i * step, end);
  if (layout.prefetch_distance > 0 && row + layout.prefetch_distance < problem.rows) {
    prefetch(x + int64_t{layout.prefetch_distance} * columns, columns * sizeof(T));
  }
  Packed<float, kItems> held[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    held[i] = rotated(loaded[i], first + i * step);
    largest = absmax_bits(largest, held[i]);
  }

  const Quantizer quantizer(max_of_row(largest, row_in_block));
  const auto write = [&](const Packed<float, kItems>& values, int column) {
    if constexpr (kItems > 2) {
      using Words = Packed<uint32_t, kItems / 4>;
      if (column < end) *reinterpret_cast<Words*>(q + column) = quantizer.as_words(values);
    } else {
      store(q, column, end, quantizer(values));
    }
  };
#pragma unroll
  for (int i = 0; i < kChunks; ++i) write(held[i], first + i * step);
  if (has_row && first == 0) problem.scale[row] = quantizer.scale();
#pragma unroll 1
  for (int start = kChunks * step; start < columns; start += step) {
    write(rotated(load<kItems>(x, start + first, end), start + first), start + first);
  }
}

template <class T, int kItems, int kChunks>
cudaError_t launch_quantize(const QuantizeProblem& problem, cudaStream_t stream) {
  const int blocks_of_columns = divide_up<int>(problem.columns, hadamard::kBlock * kChunks);
  const int threads_per_row =
      std::clamp(blocks_of_columns * Chunk<kItems>::kLanes,
                 Layout::kUsualThreads / Layout::kMostRows, Layout::kMostThreads);
  Layout layout{threads_per_row, std::max(Layout::kUsualThreads / threads_per_row, 1), 0};
  // Such a block has a multiprocessor to itself, and memory would idle while it computes. So it
  // fetches the row of the block that will follow it into L2.
  if (threads_per_row > Layout::kMostThreads / 2) {
    ARCHFIT_OPS_TRY(count_multiprocessors(&layout.prefetch_distance));
  }
  const int threads = divide_up(threads_per_row * layout.rows_per_block, 32) * 32;
  quantize_rows<T, kItems, kChunks>
      <<<divide_up<int64_t>(problem.rows, layout.rows_per_block), threads, 0, stream>>>(problem,
                                                                                        layout);
  return cudaGetLastError();
}

template <class T, int kItems>
__global__ void dequantize_rows(const DequantizeProblem problem, int chunks_per_row) {
  const int columns = problem.columns, lane = threadIdx.x % 32;
  for (int64_t i = grid_thread(); i - lane < problem.rows * chunks_per_row; i += grid_threads()) {
    const int64_t row = i / chunks_per_row;
    const int column = i % chunks_per_row * kItems, end = row < problem.rows ? columns : 0;
    const auto q = load<kItems>(problem.q + row * columns, column, end);
    const float scale = row < problem.rows ? problem.scale[row] : 0.0f;
    Chunk<kItems> chunk;
#pragma unroll
    for (int j = 0; j < kItems; ++j) chunk.values.items[j] = __fmul_rn(q.items[j], scale);
    chunk.unrotate(column, columns);
    Packed<T, kItems> x;
#pragma unroll
    for (int j = 0; j < kItems; ++j) round_into(x.items[j], chunk.values.items[j]);
    store(static_cast<T*>(problem.x) + row * columns, column, end, x);
  }
}

template <class T, int kItems>
cudaError_t launch_dequantize(const DequantizeProblem& problem, cudaStream_t stream) {
  const int chunks = divide_up<int>(problem.columns, hadamard::kBlock) * Chunk<kItems>::kLanes;
  const unsigned blocks = grid_for(problem.rows * chunks, 256);
  dequantize_rows<T, kItems><<<blocks, 256, 0, stream>>>(problem, chunks);
  return cudaGetLastError();
}

}  // namespace

int archfit_ops_quantize_rotated(const QuantizeProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    const auto fits = [&](int items) {
      return problem->columns % items == 0 && is_aligned(problem->x, 16);
    };
    const auto launch = fits(32)  ? launch_quantize<T, 32, 1>
                        : fits(8) ? launch_quantize<T, 8, 4>
                                  : launch_quantize<T, 2, 4>;
    return launch(*problem, static_cast<cudaStream_t>(stream));
  });
}

int archfit_ops_dequantize_rotated(const DequantizeProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    const bool vectors = problem->columns % 8 == 0 && is_aligned(problem->q, 8);
    const auto launch = vectors ? launch_dequantize<T, 8> : launch_dequantize<T, 2>;
    return launch(*problem, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace archfit_ops
