// The backward pass of BatchNorm and its ReLU, straight from the saved int8 values and bit mask.
#pragma once

#include "kernels/images/channel_sums.cuh"
#include "kernels/static_scales.cuh"

namespace archfit_ops::images {

// A channel's sum of the gradient, and its sum of the gradient times the saved int8 value.
struct alignas(8) GradientSums {
  float plain, weighted;

  __device__ static GradientSums none() { return {0.0f, 0.0f}; }
  __device__ void add(const GradientSums& other) {
    plain += other.plain, weighted += other.weighted;
  }
};

// The input's gradient is gain * grad + slope * (the int8 value) + offset.
struct alignas(16) GradientTerms {
  float gain, slope, offset;
};

struct BackwardWorkspace {
  GradientTerms* terms;
  GradientSums* parts;

  explicit BackwardWorkspace(const BatchNormBackwardProblem& problem)
      : terms(reinterpret_cast<GradientTerms*>(problem.workspace)),
        parts(reinterpret_cast<GradientSums*>(terms + problem.channels)) {}
};

// Calls use(i, gradients, int8 values) for each of the thread's vectors.
template <class T, int kLoads, class Use>
__device__ __forceinline__ void for_gradients(const BatchNormBackwardProblem& problem,
                                              const ThreadSlice& slice, Use use) {
  struct Loaded {
    Vector<T, kWidth> grad;
    Vector<int8_t, kWidth> normalized;
    uint32_t mask;
  };
  const auto load = [&](int64_t i) {
    return Loaded{Vector<T, kWidth>::load(problem.grad, i),
                  Vector<int8_t, kWidth>::load(problem.normalized, i),
                  problem.mask ? problem.mask[i] : 0xffu};
  };
  slice.for_each<kLoads>(load, [&](int64_t i, const Loaded& loaded) {
    const auto upstream = loaded.grad.unpacked();
    float grad[kWidth], normalized[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      grad[j] = loaded.mask >> j & 1 ? to_float(upstream.items[j]) : 0.0f;
      normalized[j] = byte_to_float(loaded.normalized.words.items[j / 4], j % 4);
    }
    use(i, grad, normalized);
  });
}

template <class Target, class T, int kLoads>
__global__ void __launch_bounds__(kThreads)
    batch_norm_backward_reduce(const BatchNormBackwardProblem problem, const Layout layout,
                               const BackwardWorkspace workspace) {
  const ThreadSlice slice(layout);
  GradientSums own[kWidth] = {};
  for_gradients<T, kLoads>(problem, slice,
                           [&](int64_t, const float* grad, const float* normalized) {
#pragma unroll
                             for (int j = 0; j < kWidth; ++j)
                               own[j].add({grad[j], grad[j] * normalized[j]});
                           });
  write_part(own, layout, slice, workspace.parts);
}

template <class Target>
__global__ void batch_norm_backward_finalize(const BatchNormBackwardProblem problem,
                                             const Layout layout,
                                             const BackwardWorkspace workspace) {
  const int channel = finalized_channel();
  const float scale = problem.saved[channel], gain = problem.saved[problem.channels + channel];
  const GradientSums all = add_parts(workspace.parts, layout);
  if (threadIdx.y > 0) return;
  const float grad_weight = all.weighted * scale, share = -gain / float(problem.pixels);
  store_float(problem.grad_weight, problem.parameter_dtype, channel, grad_weight);
  store_float(problem.grad_bias, problem.parameter_dtype, channel, all.plain);
  workspace.terms[channel] = {gain, share * grad_weight * scale, share * all.plain};
}

template <class Target, class T, int kLoads>
__global__ void __launch_bounds__(kThreads)
    batch_norm_backward_apply(const BatchNormBackwardProblem problem, const Layout layout,
                              const BackwardWorkspace workspace) {
  const ThreadSlice slice(layout);
  if (slice.is_idle) return;
  GradientTerms terms[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) terms[j] = workspace.terms[slice.vector * kWidth + j];
  for_gradients<T, kLoads>(
      problem, slice, [&](int64_t i, const float* grad, const float* normalized) {
        Packed<T, kWidth> result;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          round_into(result.items[j], fmaf(terms[j].gain, grad[j],
                                           fmaf(terms[j].slope, normalized[j], terms[j].offset)));
        }
        Vector<T, kWidth>::of(result).store(problem.grad_x, i);
      });
}

template <class Target, int kLoads>
int launch(const BatchNormBackwardProblem& problem, cudaStream_t stream) {
  const Layout layout(1, problem.pixels, problem.channels / kWidth, kSummingBlocks);
  const BackwardWorkspace workspace(problem);
  return with_dtype(problem.dtype, [&](auto tag) {
    using T = decltype(tag);
    batch_norm_backward_reduce<Target, T, kLoads>
        <<<layout.grid(), layout.block(), 0, stream>>>(problem, layout, workspace);
    batch_norm_backward_finalize<Target>
        <<<layout.vectors, finalize_block(), 0, stream>>>(problem, layout, workspace);
    if (problem.grad_x) {
      batch_norm_backward_apply<Target, T, kLoads>
          <<<layout.grid(), layout.block(), 0, stream>>>(problem, layout, workspace);
    }
    return cudaGetLastError();
  });
}

}  // namespace archfit_ops::images
