// BatchNorm in training, in two passes over the image. The second also writes the int8 values that
// the backward pass needs, and can apply ReLU and quantize for the next convolution.
#pragma once

#include "kernels/absmax.cuh"
#include "kernels/images/statistics.cuh"

namespace archfit_ops::images {

struct alignas(16) Normalizer {
  float mean, gain, bias, to_int8;

  // This is monotonic in x, so a channel's minimum and maximum give those of its output.
  template <class T>
  __device__ T output(float x, bool relu) const {
    T y;
    round_into(y, fmaf(x - mean, gain, bias));
    if (relu && to_float(y) <= 0.0f) round_into(y, 0.0f);  // NaN passes
    return y;
  }
};

struct BatchNormWorkspace {
  Normalizer* normalizers;
  Statistics* parts;
  uint32_t* absmax;  // the largest magnitude of each sample's output

  BatchNormWorkspace(const BatchNormProblem& problem, const Layout& layout)
      : normalizers(reinterpret_cast<Normalizer*>(problem.workspace)),
        parts(reinterpret_cast<Statistics*>(normalizers + problem.channels)),
        absmax(
            reinterpret_cast<uint32_t*>(parts + int64_t{layout.all_parts()} * problem.channels)) {}
};

template <class Target, class T, int kLoads>
__global__ void __launch_bounds__(kThreads)
    batch_norm_reduce(const void* x, const Layout layout, const BatchNormWorkspace workspace) {
  const ThreadSlice slice(layout);
  if (slice.part % layout.parts == 0 && slice.vector == 0 && threadIdx.y == 0) {
    workspace.absmax[slice.sample] = 0;
  }
  write_part_statistics<T, kLoads>(x, 0, layout, slice, workspace.parts);
}

__device__ inline void update_average(void* averages, const BatchNormProblem& problem,
                                      float value) {
  const float old = load_float(averages, problem.parameter_dtype, finalized_channel());
  store_float(averages, problem.parameter_dtype, finalized_channel(),
              (1.0f - problem.momentum) * old + problem.momentum * value);
}

// Runs between the passes. It adds up the partial sums, updates the running statistics, and finds
// each sample's largest output if y is to be quantized.
template <class Target, class T>
__global__ void batch_norm_finalize(const BatchNormProblem problem, const Layout layout,
                                    const BatchNormWorkspace workspace) {
  const int channel = finalized_channel();
  const auto parameter = [&](const void* values, float absent) {
    return values ? load_float(values, problem.parameter_dtype, channel) : absent;
  };
  const float weight = parameter(problem.weight, 1.0f), bias = parameter(problem.bias, 0.0f);
  const float origin = to_float(static_cast<const T*>(problem.x)[channel]);
  const Statistics all = add_parts(workspace.parts, layout);

  const float count = layout.samples * layout.pixels, offset = all.sum / count;
  const float raw_variance = fmaf(-offset, offset, all.squares / count);
  const float mean = origin + offset,
              variance = raw_variance < 0.0f ? 0.0f : raw_variance;  // keeps NaN
  const float inverse_deviation = 1.0f / sqrtf(variance + problem.eps);
  const float max_deviation = fmaxf(fmaxf(all.maximum - mean, mean - all.minimum), 0x1p-100f);
  const Normalizer normalizer{mean, weight * inverse_deviation, bias, 127.0f / max_deviation};
  if (threadIdx.y == 0) {
    workspace.normalizers[channel] = normalizer;
    problem.saved[channel] = max_deviation * inverse_deviation / 127.0f;
    problem.saved[problem.channels + channel] = normalizer.gain;
    if (problem.running_mean) {
      update_average(problem.running_mean, problem, mean);
      update_average(problem.running_variance, problem, variance * (count / (count - 1.0f)));
    }
  }
  if (problem.q == nullptr) return;

  const unsigned row_of_lanes = 0xffu << threadIdx.y % (32 / kWidth) * kWidth;
  for (int sample = threadIdx.y; sample < layout.samples; sample += kFinalizeRows) {
    Statistics own = Statistics::none();
    for (int part = sample * layout.parts; part < (sample + 1) * layout.parts; ++part) {
      own.add(workspace.parts[int64_t{part} * problem.channels + channel]);
    }
    const Packed<T, 2> ends{normalizer.output<T>(own.minimum, problem.mask != nullptr),
                            normalizer.output<T>(own.maximum, problem.mask != nullptr)};
    uint32_t largest = quantize::absmax_bits(0, ends);
    for (int lanes = kWidth / 2; lanes > 0; lanes /= 2) {
      largest = max(largest, __shfl_xor_sync(row_of_lanes, largest, lanes));
    }
    if (threadIdx.x == 0) atomicMax(workspace.absmax + sample, largest);
  }
}

template <class Target, class T, int kLoads>
__global__ void __launch_bounds__(kThreads)
    batch_norm_apply(const BatchNormProblem problem, const Layout layout,
                     const BatchNormWorkspace workspace) {
  using Floats = Vector<T, kWidth>;
  using Bytes = Vector<int8_t, kWidth>;
  release_dependent_launch();
  const ThreadSlice slice(layout);
  if (slice.is_idle) return;
  Normalizer normalizers[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j)
    normalizers[j] = workspace.normalizers[slice.vector * kWidth + j];
  const quantize::Quantizer quantizer(workspace.absmax[slice.sample]);
  if (problem.q && slice.part % layout.parts == 0 && slice.vector == 0 && threadIdx.y == 0) {
    problem.scale[slice.sample] = quantizer.scale();
  }

  const auto load = [&](int64_t i) { return Floats::load(problem.x, i); };
  slice.for_each<kLoads>(load, [&](int64_t i, const Floats& loaded) {
    auto values = loaded.unpacked();
    Packed<int8_t, kWidth> normalized;
    uint32_t mask = 0;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const float x = to_float(values.items[j]);
      // Adding 1.5 * 2^23 rounds into the low byte.
      normalized.items[j] =
          __float_as_uint(fmaf(x - normalizers[j].mean, normalizers[j].to_int8, 12582912.0f));
      values.items[j] = normalizers[j].output<T>(x, problem.mask != nullptr);
      mask |= (to_float(values.items[j]) != 0.0f) << j;
    }
    Floats::of(values).store(problem.y, i);
    Bytes::of(normalized).store(problem.normalized, i);
    if (problem.mask) problem.mask[i] = mask;
    if (problem.q) Bytes::of(quantizer(values)).store(problem.q, i);
  });
}

template <class Target, int kLoads>
int launch(const BatchNormProblem& problem, cudaStream_t stream) {
  const Layout layout(problem.samples, problem.pixels, problem.channels / kWidth, kSummingBlocks);
  const BatchNormWorkspace workspace(problem, layout);
  return with_dtype(problem.dtype, [&](auto tag) {
    using T = decltype(tag);
    batch_norm_reduce<Target, T, kLoads>
        <<<layout.grid(), layout.block(), 0, stream>>>(problem.x, layout, workspace);
    batch_norm_finalize<Target, T>
        <<<layout.vectors, finalize_block(), 0, stream>>>(problem, layout, workspace);
    batch_norm_apply<Target, T, kLoads>
        <<<layout.grid(), layout.block(), 0, stream>>>(problem, layout, workspace);
    return cudaGetLastError();
  });
}

}  // namespace archfit_ops::images
