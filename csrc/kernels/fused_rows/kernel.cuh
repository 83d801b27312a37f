// The fused row kernel: a norm or an activation, then rotation and quantization, in one pass over
// rows of 16-bit values. A row's threads hold it in registers. The order of its sums depends only
// on its length, so neither tuning nor the rest of the batch can change a result.
#pragma once

#include <algorithm>

#include "kernels/absmax.cuh"
#include "kernels/activation.cuh"
#include "kernels/fused_rows/rotation.cuh"

namespace archfit_ops::fused_rows {

template <class T>
__device__ __forceinline__ FloatFragment widen_all(const HalfFragment& raw) {
  FloatFragment values;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) values.items[i] = widen<T>(raw.items[i]);
  return values;
}

template <class T, bool kMultiplies>
__device__ __forceinline__ HalfFragment combine_all(HalfFragment a, const HalfFragment b) {
#pragma unroll
  for (int i = 0; i < kPieces; ++i) a.items[i] = combine<T, kMultiplies>(a.items[i], b.items[i]);
  return a;
}

// Computes `leading` concatenated with activation(x) * other. Every activation maps zero to zero,
// so padding stays zero.
template <class T>
struct Activate {
  ActivationFunction function;

  __device__ __forceinline__ FloatFragment operator()(const FusedRowsProblem& problem,
                                                      const Layout& layout,
                                                      const ThreadPosition& position) const {
    const int skipped = uint32_t(problem.leading_columns) / kHalves;
    const auto is_leading = [&](int i) {
      return i * kPieceColumns < problem.leading_columns - position.column;
    };
    const Halves *xs = position.in(problem.x) - skipped,
                 *others = position.in(problem.other) - skipped;
    HalfFragment raw{}, other{};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (!position.has(i) || is_leading(i)) continue;
      raw.items[i] = xs[i * kQuad];
      if (problem.other.data) other.items[i] = others[i * kQuad];
    }
    if (!is_leading(kPieces - 1)) raw = activate(raw);
    if (problem.other.data) raw = combine_all<T, true>(raw, other);
    if (is_leading(0) && position.has(0)) {
      const Halves* leading = position.in(problem.leading);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        if (is_leading(i)) raw.items[i] = leading[i * kQuad];
      }
    }
    return problem.rotate ? rotate_with_mma<T>(raw, position) : widen_all<T>(raw);
  }

 private:
  __device__ __forceinline__ HalfFragment activate(HalfFragment raw) const {
    function.with_function([&](auto of) {
#pragma unroll
      for (Halves& halves : raw.items) {
        Floats values = widen<T>(halves);
#pragma unroll
        for (float& value : values.items) value = of(value);
        halves = narrow<T>(values);
      }
    });
    return raw;
  }
};

// Computes norm(x + other * gate) * weight + bias.
template <class T>
struct Normalize {
  __device__ __forceinline__ FloatFragment operator()(const FusedRowsProblem& problem,
                                                      const Layout& layout,
                                                      const ThreadPosition& position) const {
    // The weights are prefetched into L2, since no registers are free for them until the sums are
    // done. Only one row does it, or all rows would queue for the same few cache lines.
    if (position.row == problem.rows - 1 && problem.weight.data && position.has(0)) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(position.in(problem.weight)));
      if (position.has(2))
        asm volatile("prefetch.global.L2 [%0+128];" ::"l"(position.in(problem.weight)));
    }
    HalfFragment raw = position.load(problem.x);
    if (problem.other.data) {
      HalfFragment other = position.load(problem.other);
      if (problem.gate.data) other = combine_all<T, true>(other, position.load(problem.gate));
      raw = combine_all<T, false>(raw, other);
    }
    if (problem.sum) position.store(problem.sum, problem.columns, raw);
    FloatFragment values = widen_all<T>(raw);
    if (problem.norm == Norm::kLayer || problem.norm == Norm::kLayerOffset) {
      const float total = sum<0>(layout, values, [](float value) { return value; });
      // One correction step makes the mean as exact as a division, so a constant row gives zeros.
      const float estimate = total * layout.inverse_columns;
      const float mean =
          fmaf(fmaf(-estimate, problem.columns, total), layout.inverse_columns, estimate);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
#pragma unroll
        for (float& value : values.items[i].items) value -= position.has(i) ? mean : 0.0f;
      }
    }
    const float squares = sum<1>(layout, values, [](float value) { return value * value; });
    raw = apply_affine(problem, position, values,
                       rsqrtf(squares * layout.inverse_columns + problem.eps));
    if (problem.y) position.store(problem.y, problem.columns, raw);
    if (!problem.rotate) return widen_all<T>(raw);
    // A caller that keeps y may quantize it separately, and must then get the same bits.
    return problem.y ? rotate_exactly<T>(raw, position) : rotate_with_mma<T>(raw, position);
  }

 private:
  template <int kCallSite, class Term>
  __device__ __forceinline__ static float sum(const Layout& layout, const FloatFragment& values,
                                              Term term) {
    float sums[2] = {};
#pragma unroll
    for (const Floats& floats : values.items) {
#pragma unroll
      for (int i = 0; i < kHalves; ++i) sums[i % 2] += term(floats.items[i]);
    }
    return reduce_row<kCallSite>(layout, sums[0] + sums[1], [](float a, float b) { return a + b; });
  }

  __device__ __forceinline__ static HalfFragment apply_affine(const FusedRowsProblem& problem,
                                                              const ThreadPosition& position,
                                                              FloatFragment values, float factor) {
    HalfFragment raw = position.load(problem.weight);
    if (problem.norm == Norm::kRmsRounded && problem.weight.data) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
#pragma unroll
        for (float& value : values.items[i].items) value *= factor;
        raw.items[i] = combine<T, true>(narrow<T>(values.items[i]), raw.items[i]);
      }
      return raw;
    }
    const bool is_offset = problem.norm == Norm::kRmsOffset || problem.norm == Norm::kLayerOffset;
    const float offset = is_offset || !problem.weight.data ? factor : 0.0f;
    const Halves* biases = position.in(problem.bias);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Floats gains = widen<T>(raw.items[i]);
      Floats result = widen<T>(problem.bias.data && position.has(i) ? biases[i * kQuad] : Halves{});
#pragma unroll
      for (int j = 0; j < kHalves; ++j) {
        result.items[j] =
            fmaf(values.items[i].items[j], fmaf(gains.items[j], factor, offset), result.items[j]);
      }
      raw.items[i] = narrow<T>(result);
    }
    return raw;
  }
};

// The Target parameter gives each target's kernels their own symbols, so they link side by side.
template <class Target, class Function>
__global__ void __launch_bounds__(kMaxThreads)
    kernel(const FusedRowsProblem problem, const Layout layout, const Function function,
           const bool is_early) {
  release_dependent_launch();
  const ThreadPosition position(problem, layout);
  if (is_early) wait_for_previous_kernel();
  const FloatFragment values = function(problem, layout, position);
  if (problem.q == nullptr) return;

  uint32_t largest = 0;
#pragma unroll
  for (const Floats& floats : values.items) largest = quantize::float_absmax_bits(largest, floats);
  const quantize::Quantizer quantizer(
      reduce_row<2>(layout, largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  Packed<Packed<uint32_t, kHalves / 4>, kPieces> words;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) words.items[i] = quantizer.as_words(values.items[i]);
  position.store(problem.q, problem.columns, words);
  if (threadIdx.x == 0 && position.has(0)) problem.scale[position.row] = quantizer.scale();
}

// Launches the kernel. Short rows share a block of about `threads` threads.
template <class Target>
int launch(const FusedRowsProblem& problem, int threads, cudaStream_t stream) {
  const Layout layout(problem);
  const int width = layout.threads, rows_of_whole_warps = 32 / layout.segment_length;
  const dim3 block(
      width, divide_up(std::max(threads / width, 1), rows_of_whole_warps) * rows_of_whole_warps);
  const uint32_t blocks = divide_up<uint32_t>(problem.rows, block.y);
  // Starting early hides the launch latency, but makes every block wait for the previous kernel
  // explicitly, so it is only used for small grids.
  constexpr uint32_t kMaxEarlyBlocks = 256;
  const bool is_early =
      Target::compute_capability >= 90 && blocks <= kMaxEarlyBlocks && launches_may_overlap();
  const auto run = [&](auto function) {
    cudaLaunchAttribute attribute = early_start();
    const cudaLaunchConfig_t config{blocks, block, 0, stream, &attribute, is_early ? 1u : 0u};
    return cudaLaunchKernelEx(&config, kernel<Target, decltype(function)>, problem, layout,
                              function, is_early);
  };
  const auto run_as = [&](auto tag) {
    using T = decltype(tag);
    if (problem.norm != Norm::kNone) return run(Normalize<T>{});
    return run(Activate<T>{ActivationFunction(problem.activation)});
  };
  return problem.dtype == Dtype::kFloat16 ? run_as(__half{}) : run_as(__nv_bfloat16{});
}

}  // namespace archfit_ops::fused_rows
