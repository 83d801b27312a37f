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

// A thread takes 32 neighbouring columns, which keeps all but one butterfly stage in its registers.
constexpr int kItems = kFusedRowMultiple, kVectors = kItems / kHalves, kMostThreads = 1024;
static_assert(kMostThreads * kItems == kMaxFusedRow);

using Raw = Packed<Halves, kVectors>;
using Values = Packed<float, kItems>;

// This thread's place in its row. threadIdx.x runs along a row, and threadIdx.y over rows.
// A thread beyond the data still takes part in shuffles. It reads the last values again, which is
// cheaper than not reading, and its results count for nothing.
struct Place {
  uint32_t row, sample, row_in_sample, vector;
  int column, end;  // `end` is 0 beyond the last row

  __device__ explicit Place(const FusedRowsProblem& problem)
      : row(blockIdx.x * blockDim.y + threadIdx.y),
        column(threadIdx.x * kItems),
        end(row < problem.rows ? problem.columns : 0) {
    const uint32_t read_row = min(row, problem.rows - 1);
    sample = read_row / problem.rows_per_sample, row_in_sample = read_row % problem.rows_per_sample;
    vector = min(column, problem.columns - kItems) / kHalves;
  }

  __device__ bool is_inside() const { return column < end; }

  // `skipped` of the row's columns come before the operand's first.
  __device__ const Raw& in(const RowOperand& operand, uint32_t skipped = 0) const {
    const uint64_t start =
        uint64_t{sample} * operand.sample_pitch + uint64_t{row_in_sample} * operand.row_pitch;
    return *reinterpret_cast<const Raw*>(static_cast<const Halves*>(operand.data) + start +
                                         (vector - skipped / kHalves));
  }

  // Neighbours trade vectors, so that each instruction writes whole 32-byte sectors.
  __device__ __forceinline__ void store(void* matrix, const Raw& raw) const {
    const int odd = threadIdx.x % 2, even_column = column - odd * kItems;
    uint16_t* at =
        static_cast<uint16_t*>(matrix) + int64_t{row} * end + even_column + odd * kHalves;
#pragma unroll
    for (int i = 0; i < kVectors; i += 2) {
      Halves evens, odds;  // what this thread writes of each thread's columns
#pragma unroll
      for (int j = 0; j < kHalves / 2; ++j) {
        const uint32_t first = raw.items[i].items[j], second = raw.items[i + 1].items[j];
        const uint32_t traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
        evens.items[j] = odd ? traded : first, odds.items[j] = odd ? second : traded;
      }
      if (even_column < end) *reinterpret_cast<Halves*>(at + i * kHalves) = evens;
      if (even_column + kItems < end) *reinterpret_cast<Halves*>(at + kItems + i * kHalves) = odds;
    }
  }
};

template <class T>
__device__ __forceinline__ Values widen_all(const Raw raw) {
  Values values;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const Floats floats = widen<T>(raw.items[i]);
#pragma unroll
    for (int j = 0; j < kHalves; ++j) values.items[i * kHalves + j] = floats.items[j];
  }
  return values;
}

template <class T>
__device__ __forceinline__ Raw narrow_all(const Values& values) {
  Raw raw;
#pragma unroll
  for (int i = 0; i < kItems; i += 2) {
    raw.items[i / kHalves].items[i % kHalves / 2] = pack(T{}, values.items[i], values.items[i + 1]);
  }
  return raw;
}

template <class T, bool kMultiplies>
__device__ __forceinline__ Raw combine_all(Raw a, const Raw b) {
#pragma unroll
  for (int i = 0; i < kVectors; ++i) a.items[i] = combine<T, kMultiplies>(a.items[i], b.items[i]);
  return a;
}

// A row's threads form segments of this many, each of which lies within one warp.
__host__ __device__ inline int segment_length(int threads) { return min(threads & -threads, 32); }

// Combines the values of a row's threads. Each kUse has its own shared memory, for one call.
template <int kUse, class Value, class Combine>
__device__ __forceinline__ Value across_row(Value value, Combine combine) {
  __shared__ Value of_segment[kMostThreads / 2];
  const int length = segment_length(blockDim.x), shift = __ffs(length) - 1;
  const auto across_segment = [&] {
#pragma unroll
    for (int offset = 16; offset > 0; offset /= 2) {
      const Value other = __shfl_xor_sync(~0u, value, offset);
      if (offset < length) value = combine(value, other);
    }
  };
  across_segment();
  if (length == blockDim.x) return value;
  const int segments = blockDim.x >> shift, lane = threadIdx.x & (length - 1);
  Value* own = of_segment + threadIdx.y * segments;
  if (lane == 0) own[threadIdx.x >> shift] = value;
  __syncthreads();
  value = lane < segments ? own[lane] : Value{};
#pragma unroll 1
  for (int i = lane + length; i < segments; i += length) value = combine(value, own[i]);
  across_segment();
  return value;
}

// `leading`, and then activation(x) * other
template <class T>
struct Activate {
  ActivationFunction function;

  __device__ __forceinline__ Values operator()(const FusedRowsProblem& problem,
                                               const Place& place) const {
    if (place.column < problem.leading_columns) return widen_all<T>(place.in(problem.leading));
    Raw raw = place.in(problem.x, problem.leading_columns), other;
    if (problem.other.data) other = place.in(problem.other, problem.leading_columns);
    Values values = widen_all<T>(raw);
    function.apply(values);
    raw = narrow_all<T>(values);
    if (problem.other.data) raw = combine_all<T, true>(raw, other);
    return widen_all<T>(raw);
  }
};

// norm(x + other * gate) * weight + bias
template <class T>
struct Normalize {
  __device__ __forceinline__ Values operator()(const FusedRowsProblem& problem,
                                               const Place& place) const {
    // The weights would not fit in registers until the sums are done. If every row asked L2 for
    // them early, they would all queue at the same few lines.
    if (place.row == 0 && problem.weight.data) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(&place.in(problem.weight)));
    }
    Raw raw = place.in(problem.x);
    if (problem.other.data) {
      Raw other = place.in(problem.other);
      if (problem.gate.data) other = combine_all<T, true>(other, place.in(problem.gate));
      raw = combine_all<T, false>(raw, other);
    }
    if (problem.sum) place.store(problem.sum, raw);
    Values values = widen_all<T>(raw);
    if (problem.norm == Norm::kLayer || problem.norm == Norm::kLayerOffset) {
      const float center = mean<0>(problem, place, values, [](float value) { return value; });
#pragma unroll
      for (float& value : values.items) value -= center;
    }
    const float square = mean<1>(problem, place, values, [](float value) { return value * value; });
    const float factor = rsqrtf(square + problem.eps);
    raw = weigh(problem, place, values, factor);
    if (problem.y) place.store(problem.y, raw);
    return widen_all<T>(raw);
  }

 private:
  template <int kUse, class Term>
  __device__ __forceinline__ static float mean(const FusedRowsProblem& problem, const Place& place,
                                               const Values& values, Term term) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) sums[i % 2] += term(values.items[i]);
    const float sum = across_row<kUse>(place.is_inside() ? sums[0] + sums[1] : 0.0f,
                                       [](float a, float b) { return a + b; });
    return sum / problem.columns;
  }

  __device__ __forceinline__ static Raw weigh(const FusedRowsProblem& problem, const Place& place,
                                              Values values, float factor) {
    const Raw weights = problem.weight.data ? place.in(problem.weight) : Raw{};
    if (problem.norm == Norm::kRmsRounded && problem.weight.data) {
#pragma unroll
      for (float& value : values.items) value *= factor;
      return combine_all<T, true>(narrow_all<T>(values), weights);
    }
    const bool is_offset = problem.norm == Norm::kRmsOffset || problem.norm == Norm::kLayerOffset;
    const float offset = is_offset || !problem.weight.data ? factor : 0.0f;
    Raw raw;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Floats gains = widen<T>(weights.items[i]);
      Floats result = widen<T>(problem.bias.data ? place.in(problem.bias).items[i] : Halves{});
#pragma unroll
      for (int j = 0; j < kHalves; ++j) {
        result.items[j] = fmaf(values.items[i * kHalves + j], fmaf(gains.items[j], factor, offset),
                               result.items[j]);
      }
      raw.items[i] = narrow<T>(result);
    }
    return raw;
  }
};

// Target keeps the kernels of different targets apart at link time.
template <class Target, class Function>
__global__ void __launch_bounds__(kMostThreads)
    kernel(const FusedRowsProblem problem, const Function function, const bool is_early) {
  release_dependent_launch();
  const Place place(problem);
  if (is_early) wait_for_previous_kernel();
  hadamard::Chunk<kItems> chunk{function(problem, place)};
  if (problem.q == nullptr) return;

  if (problem.rotate) chunk.rotate(place.column, problem.columns);
  const uint32_t largest = place.is_inside() ? quantize::float_absmax_bits(0, chunk.values) : 0;
  const quantize::Quantizer quantizer(
      across_row<2>(largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  if (!place.is_inside()) return;
  if (threadIdx.x == 0) problem.scale[place.row] = quantizer.scale();
  *reinterpret_cast<Packed<uint32_t, kItems / 4>*>(problem.q + int64_t{place.row} * place.end +
                                                   place.column) = quantizer.as_words(chunk.values);
}

// Whole Hadamard blocks, in a few segments, so that no lanes idle on widths such as 384 or 1,280.
inline int threads_per_row(int columns) {
  constexpr int kUsualSegments = 8;
  const int needed = columns / kItems;
  int length = hadamard::Chunk<kItems>::kLanes;
  while (length < 32 && length * kUsualSegments < needed) length *= 2;
  return divide_up(needed, length) * length;
}

// Short rows share a block of about `threads`.
template <class Target>
int launch(const FusedRowsProblem& problem, int threads, cudaStream_t stream) {
  const int width = threads_per_row(problem.columns);
  const int rows_of_whole_warps = 32 / segment_length(width);
  const dim3 block(
      width, divide_up(std::max(threads / width, 1), rows_of_whole_warps) * rows_of_whole_warps);
  const uint32_t blocks = divide_up<uint32_t>(problem.rows, block.y);
  // Starting early saves a launch's delay, but then every block has to check that it may go on.
  constexpr uint32_t kMostEarlyBlocks = 256;
  const bool is_early =
      Target::compute_capability >= 90 && blocks <= kMostEarlyBlocks && launches_may_overlap();
  const auto run = [&](auto function) {
    cudaLaunchAttribute attribute = early_start();
    const cudaLaunchConfig_t config{blocks, block, 0, stream, &attribute, is_early ? 1u : 0u};
    return cudaLaunchKernelEx(&config, kernel<Target, decltype(function)>, problem, function,
                              is_early);
  };
  const auto run_as = [&](auto tag) {
    using T = decltype(tag);
    if (problem.norm != Norm::kNone) return run(Normalize<T>{});
    return run(Activate<T>{ActivationFunction(problem.activation)});
  };
  return problem.dtype == Dtype::kFloat16 ? run_as(__half{}) : run_as(__nv_bfloat16{});
}

}  // namespace archfit_ops::fused_rows
