// Applies what follows a convolution with a float output, in one pass: bias, BatchNorm, residual,
// activation and quantization.
#pragma once

#include "kernels/images/thread_layout.cuh"
#include "kernels/static_scales.cuh"

namespace archfit_ops::images {

template <class Target, class T, int kWidth, int kLoads>
__global__ void __launch_bounds__(kThreads)
    finish_image(const FinishImageProblem problem, const Layout layout) {
  using Floats = Vector<T, kWidth>;
  using Bytes = Vector<int8_t, kWidth>;
  release_dependent_launch();
  const Finish& finish = problem.finish;
  const ThreadSlice slice(layout);

  __shared__ ScaleBias block_terms[kWidth][32];
  for (int j = threadIdx.y; j < kWidth && !slice.is_idle; j += blockDim.y) {
    const int channel = slice.vector * kWidth + j;
    const float bias = problem.bias ? load_float(problem.bias, problem.bias_dtype, channel) : -0.0f;
    block_terms[j][threadIdx.x] =
        RawNorm(finish.norm, channel, problem.channels).fold_into({1.0f, bias}, finish.norm);
  }
  __syncthreads();
  if (slice.is_idle) return;
  ScaleBias terms[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) terms[j] = block_terms[j][threadIdx.x];

  const float residual_scale = finish.residual_scale ? *finish.residual_scale : 0.0f;
  const float inverse = problem.q ? __frcp_rn(*finish.out_scale) : 0.0f;
  const Saturator saturate(finish.activation, inverse);
  const float lowest = finish.activation == Activation::kIdentity ? -INFINITY : 0.0f;
  const float highest = finish.activation == Activation::kRelu6 ? 6.0f : INFINITY;

  struct Loaded {
    Floats x, residual;
    Bytes int8_residual;
  };
  const auto load = [&](int64_t i) {
    Loaded loaded{Floats::load(problem.x, i)};
    if (finish.residual_scale) {
      loaded.int8_residual = Bytes::load(finish.residual, i);
    } else if (finish.residual) {
      loaded.residual = Floats::load(finish.residual, i);
    }
    return loaded;
  };
  slice.for_each<kLoads>(load, [&](int64_t i, const Loaded& loaded) {
    auto x = loaded.x.unpacked();
    float values[kWidth];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      values[j] = __fadd_rn(__fmul_rn(to_float(x.items[j]), terms[j].scale), terms[j].bias);
    }
    if (finish.residual_scale) {
      const auto residual = loaded.int8_residual.unpacked();
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        values[j] = __fadd_rn(values[j], __fmul_rn(residual.items[j], residual_scale));
      }
    } else if (finish.residual) {
      const auto residual = loaded.residual.unpacked();
#pragma unroll
      for (int j = 0; j < kWidth; ++j)
        values[j] = __fadd_rn(values[j], to_float(residual.items[j]));
    }
    if (problem.q) {
      Packed<int8_t, kWidth> q;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) q.items[j] = saturate(__fmul_rn(values[j], inverse));
      Bytes::of(q).store(problem.q, i);
    }
    if (problem.y) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {  // written so that NaN passes
        const float value = values[j];
        round_into(x.items[j], value < lowest ? lowest : value > highest ? highest : value);
      }
      Floats::of(x).store(problem.y, i);
    }
  });
}

template <class Target, int kLoads>
int launch(FinishImageProblem problem, cudaStream_t stream) {
  constexpr int kWidth = 8, kBlocks = 4096;
  const int64_t elements = problem.pixels * problem.channels;
  if (!problem.bias && !problem.finish.norm.mean && elements % kWidth == 0) {
    problem.pixels = elements / kWidth, problem.channels = kWidth;  // nothing is per-channel
  }
  const int width = problem.channels % kWidth == 0 ? kWidth : 1;
  const Layout layout(1, problem.pixels, problem.channels / width, kBlocks);
  return with_dtype(problem.dtype, [&](auto tag) {
    using T = decltype(tag);
    const auto kernel =
        width == 1 ? finish_image<Target, T, 1, kLoads> : finish_image<Target, T, kWidth, kLoads>;
    kernel<<<layout.grid(), layout.block(), 0, stream>>>(problem, layout);
    return cudaGetLastError();
  });
}

}  // namespace archfit_ops::images
