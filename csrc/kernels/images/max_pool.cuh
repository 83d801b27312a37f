// Max pooling of a channels-last image, int8 or float, without the indices that training needs.
#pragma once

#include "kernels/images/thread_layout.cuh"

namespace archfit_ops::images {

template <class T, int kWidth>
__device__ __forceinline__ Vector<T, kWidth> larger(Vector<T, kWidth> a, Vector<T, kWidth> b) {
  if constexpr (sizeof(T) == 1 && kWidth > 1) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i)
      a.words.items[i] = __vmaxs4(a.words.items[i], b.words.items[i]);
    return a;
  } else if constexpr (sizeof(T) == 1) {
    return a.words.items[0] < b.words.items[0] ? b : a;
  } else {
    auto best = a.unpacked();
    const auto other = b.unpacked();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = to_float(other.items[i]);
      if (value > to_float(best.items[i]) || value != value) best.items[i] = other.items[i];
    }
    return Vector<T, kWidth>::of(best);
  }
}

template <class T, int kWidth>
__device__ __forceinline__ Vector<T, kWidth> lowest() {
  Packed<T, kWidth> values;
#pragma unroll
  for (T& value : values.items) {
    if constexpr (sizeof(T) == 1) {
      value = INT8_MIN;
    } else {
      round_into(value, -INFINITY);
    }
  }
  return Vector<T, kWidth>::of(values);
}

// A block takes one row of the output image at a time. It loads kLoads taps of a window together.
template <class Target, class T, int kWidth, int kLoads>
__global__ void __launch_bounds__(kThreads) max_pool(const MaxPoolProblem problem) {
  using Values = Vector<T, kWidth>;
  release_dependent_launch();
  const Window height = problem.height, width = problem.width;
  const int vectors = problem.channels / kWidth, line_length = width.output * vectors;
  for (int64_t line = blockIdx.x; line < problem.batch * height.output; line += gridDim.x) {
    const int64_t first_line = line / height.output * height.input;
    const int top = line % height.output * height.stride - height.padding;
    for (int i = threadIdx.x; i < line_length; i += blockDim.x) {
      const int left = i / vectors * width.stride - width.padding, vector = i % vectors;
      Values best = lowest<T, kWidth>();
      for (int r = 0; r < height.filter; ++r) {
        const unsigned h = top + r * height.dilation;
        if (h >= unsigned(height.input)) continue;
        const int64_t start = (first_line + h) * width.input * vectors + vector;
#pragma unroll 1
        for (int s = 0; s < width.filter; s += kLoads) {
          Values taps[kLoads];
#pragma unroll
          for (int j = 0; j < kLoads; ++j) {
            const unsigned w = left + (s + j) * width.dilation;
            const bool is_inside = s + j < width.filter && w < unsigned(width.input);
            taps[j] =
                is_inside ? Values::load(problem.x, start + w * vectors) : lowest<T, kWidth>();
          }
#pragma unroll
          for (const Values& tap : taps) best = larger(best, tap);
        }
      }
      best.store(problem.y, line * line_length + i);
    }
  }
}

template <class Target, int kLoads>
int launch(const MaxPoolProblem& problem, cudaStream_t stream) {
  const auto launch_as = [&](auto tag) {
    using T = decltype(tag);
    constexpr int kWidth = 16 / sizeof(T);
    const auto kernel = problem.channels % kWidth == 0 ? max_pool<Target, T, kWidth, kLoads>
                                                       : max_pool<Target, T, 1, kLoads>;
    kernel<<<grid_for(problem.batch * problem.height.output, 1), kThreads, 0, stream>>>(problem);
    return cudaGetLastError();
  };
  return problem.dtype == Dtype::kInt8 ? launch_as(int8_t{}) : with_dtype(problem.dtype, launch_as);
}

}  // namespace archfit_ops::images
