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
struct Place {
  uint32_t row, sample, row_in_sample;
  int column, end;  // `end` is 0 beyond the last row, whose threads still take part in shuffles

  __device__ explicit Place(const FusedRowsProblem& problem)
      : row(blockIdx.x * blockDim.y + threadIdx.y),
        sample(row / problem.rows_per_sample),
        row_in_sample(row % problem.rows_per_sample),
        column(threadIdx.x * kItems),
        end(row < problem.rows ? problem.columns : 0) {}

  __device__ bool is_inside() const { return column < end; }

  // `skipped` of the row's columns come before the operand's first.
  __device__ const Halves* in(const RowOperand& operand, int skipped = 0) const {
    const int64_t start = sample * operand.sample_pitch + row_in_sample * operand.row_pitch;
    return static_cast<const Halves*>(operand.data) + (start + column - skipped) / kHalves;
  }

  __device__ Raw load(const RowOperand& operand, int skipped = 0) const {
    Raw raw{};
    if (is_inside()) raw = *reinterpret_cast<const Raw*>(in(operand, skipped));
    return raw;
  }

  // For what is needed only after the row's sums, and would not fit in registers until then.
  __device__ void prefetch(const RowOperand& operand) const {
    if (operand.data && is_inside()) asm volatile("prefetch.global.L1 [%0];" ::"l"(in(operand)));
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
__device__ __forceinline__ Values widen_all(const Raw& raw) {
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
__device__ __forceinline__ Raw combine_all(Raw a, const Raw& b) {
#pragma unroll
  for (int i = 0; i < kVectors; ++i) a.items[i] = combine<T, kMultiplies>(a.items[i], b.items[i]);
  return a;
}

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

// `leading`, and then activation(x) * other
template <class T>
struct Activate {
  ActivationFunction function;

  __device__ __forceinline__ Values operator()(const FusedRowsProblem& problem,
                                               const Place& place) const {
    if (place.column < problem.leading_columns) return widen_all<T>(place.load(problem.leading));
    Raw raw = place.load(problem.x, problem.leading_columns), other;
    if (problem.other.data) other = place.load(problem.other, problem.leading_columns);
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
    place.prefetch(problem.weight), place.prefetch(problem.bias);
    Raw raw = place.load(problem.x);
    if (problem.other.data) {
      Raw other = place.load(problem.other);
      if (problem.gate.data) other = combine_all<T, true>(other, place.load(problem.gate));
      raw = combine_all<T, false>(raw, other);
    }
    if (problem.sum) place.store(problem.sum, raw);
    Values values = widen_all<T>(raw);
    if (problem.norm == Norm::kLayer || problem.norm == Norm::kLayerOffset) {
      const float center = mean<0>(problem, values, [](float value) { return value; });
#pragma unroll
      for (float& value : values.items) value -= place.is_inside() ? center : 0.0f;
    }
    const float square = mean<1>(problem, values, [](float value) { return value * value; });
    const float factor = place.is_inside() ? rsqrtf(square + problem.eps) : 0.0f;
#pragma unroll
    for (float& value : values.items) value *= factor;
    raw = weigh(problem, place, values);
    if (problem.y) place.store(problem.y, raw);
    return widen_all<T>(raw);
  }

 private:
  template <int kUse, class Term>
  __device__ __forceinline__ static float mean(const FusedRowsProblem& problem,
                                               const Values& values, Term term) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kItems; ++i) sums[i % 2] += term(values.items[i]);
    const float sum = across_row<kUse>(sums[0] + sums[1], [](float a, float b) { return a + b; });
    return sum / problem.columns;
  }

  __device__ __forceinline__ static Raw weigh(const FusedRowsProblem& problem, const Place& place,
                                              const Values& values) {
    const Raw weights = problem.weight.data ? place.load(problem.weight) : Raw{};
    if (problem.norm == Norm::kRmsRounded && problem.weight.data) {
      return combine_all<T, true>(narrow_all<T>(values), weights);
    }
    const bool is_offset = problem.norm == Norm::kRmsOffset || problem.norm == Norm::kLayerOffset;
    const float offset = is_offset || !problem.weight.data ? 1.0f : 0.0f;
    const Halves* bias = place.in(problem.bias);
    Raw raw;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Floats gains = widen<T>(weights.items[i]);
      Floats result = widen<T>(problem.bias.data && place.is_inside() ? bias[i] : Halves{});
#pragma unroll
      for (int j = 0; j < kHalves; ++j) {
        result.items[j] =
            fmaf(values.items[i * kHalves + j], gains.items[j] + offset, result.items[j]);
      }
      raw.items[i] = narrow<T>(result);
    }
    return raw;
  }
};

// Target keeps the kernels of different targets apart at link time.
template <class Target, class Function>
__global__ void __launch_bounds__(kMostThreads)
    kernel(const FusedRowsProblem problem, const Function function) {
  release_dependent_launch();
  const Place place(problem);
  wait_for_previous_kernel();
  hadamard::Chunk<kItems> chunk{function(problem, place)};
  if (problem.q == nullptr) return;

  if (problem.rotate) chunk.rotate(place.column, problem.columns);
  const uint32_t largest = quantize::float_absmax_bits(0, chunk.values);
  const quantize::Quantizer quantizer(
      across_row<2>(largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  if (!place.is_inside()) return;
  if (threadIdx.x == 0) problem.scale[place.row] = quantizer.scale();
  *reinterpret_cast<Packed<uint32_t, kItems / 4>*>(problem.q + int64_t{place.row} * place.end +
                                                   place.column) = quantizer.as_words(chunk.values);
}

// Whole warps, or a part of one that holds whole Hadamard blocks.
inline int threads_per_row(int columns) {
  int threads = hadamard::Chunk<kItems>::kLanes;
  while (threads * kItems < columns) threads += std::min(threads, 32);
  return threads;
}

// Short rows share a block of about `threads`.
template <class Target>
int launch(const FusedRowsProblem& problem, int threads, cudaStream_t stream) {
  const int width = threads_per_row(problem.columns);
  const dim3 block(width, std::max(threads / width, 1));
  const auto run = [&](auto function) {
    return launch_early<Target>(kernel<Target, decltype(function)>,
                                divide_up<uint32_t>(problem.rows, block.y), block, stream, problem,
                                function);
  };
  const auto run_as = [&](auto tag) {
    using T = decltype(tag);
    if (problem.norm != Norm::kNone) return run(Normalize<T>{});
    return run(Activate<T>{ActivationFunction(problem.activation)});
  };
  return problem.dtype == Dtype::kFloat16 ? run_as(__half{}) : run_as(__nv_bfloat16{});
}

}  // namespace archfit_ops::fused_rows
