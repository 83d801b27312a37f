// GroupNorm, an activation and the next convolution's quantization, in two passes over the image.
// The first also finds each channel's minimum and maximum, which give the quantization scale before
// the output exists.
#include "kernels/absmax.cuh"
#include "kernels/activation.cuh"
#include "kernels/images/statistics.cuh"

namespace archfit_ops {
namespace images {
namespace {

constexpr int kLoads = 4, kMaxWarps = 32;

struct alignas(16) ChannelAffine {
  float mean, gain, bias;

  __device__ float operator()(float x) const { return fmaf(x - mean, gain, bias); }
};

struct Workspace {
  ChannelAffine* maps;  // [samples, channels]
  Statistics* parts;
  uint32_t* absmax;  // the largest magnitude of each sample's output

  Workspace(const GroupNormProblem& problem, const Layout& layout)
      : maps(reinterpret_cast<ChannelAffine*>(problem.workspace)),
        parts(reinterpret_cast<Statistics*>(maps + int64_t{problem.samples} * problem.channels)),
        absmax(
            reinterpret_cast<uint32_t*>(parts + int64_t{layout.all_parts()} * problem.channels)) {}
};

__device__ bool starts_sample(const ThreadSlice& slice, const Layout& layout) {
  return slice.part % layout.parts == 0 && slice.vector == 0 && threadIdx.y == 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    group_norm_reduce(const void* x, const Layout layout, const Workspace workspace) {
  const ThreadSlice slice(layout);
  if (starts_sample(slice, layout)) workspace.absmax[slice.sample] = 0;
  write_part_statistics<T, kLoads>(x, slice.sample * layout.pixels, layout, slice, workspace.parts);
}

// Adds one value from each warp, and returns the sum to every thread. Each call in a kernel needs
// its own kCallSite, which gives it its own shared memory.
template <int kCallSite>
__device__ float add_warps(float value) {
  __shared__ float per_warp[kMaxWarps];
  if (threadIdx.x == 0) per_warp[threadIdx.y] = value;
  __syncthreads();
  float sum = 0.0f;
  for (int warp = 0; warp < blockDim.y; ++warp) sum += per_warp[warp];
  return sum;
}

// Runs between the passes, and turns the partial sums into each channel's affine map. A block takes
// one group of one sample, and each of its warps takes whole channels.
template <class T>
__global__ void __launch_bounds__(32 * kMaxWarps)
    group_norm_finalize(const GroupNormProblem problem, const Layout layout,
                        const Workspace workspace, const ActivationFunction function) {
  const int sample = blockIdx.x / problem.groups, size = problem.channels / problem.groups;
  const int first = blockIdx.x % problem.groups * size + threadIdx.y,
            end = first - threadIdx.y + size;
  const int64_t own = int64_t{sample} * problem.channels;
  Statistics* const parts = workspace.parts + own * layout.parts;
  const auto read = [](const void* values, int64_t index, float absent) {
    return values ? to_float(static_cast<const T*>(values)[index]) : absent;
  };

  // Overwrite each channel's first partial result with its mean, variance, minimum and maximum.
  float means = 0.0f;
  for (int channel = first; channel < end; channel += blockDim.y) {
    Statistics all = Statistics::none();
    for (int part = threadIdx.x; part < layout.parts; part += 32) {
      all.add(parts[int64_t{part} * problem.channels + channel]);
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(~0u, value, lanes); };
      all.add({other(all.sum), other(all.squares), other(all.minimum), other(all.maximum)});
    }
    const float offset = all.sum / layout.pixels;
    const float mean = read(problem.x, own * layout.pixels + channel, 0.0f) + offset +
                       read(problem.shift, own + channel, 0.0f);
    const float raw_variance = fmaf(-offset, offset, all.squares / layout.pixels);
    if (threadIdx.x == 0)
      parts[channel] = {mean, raw_variance < 0.0f ? 0.0f : raw_variance, all.minimum, all.maximum};
    means += mean;
  }
  const float mean = add_warps<0>(means) / size;
  float variances = 0.0f;
  for (int channel = first; channel < end; channel += blockDim.y) {
    const float distance = parts[channel].sum - mean;
    variances += fmaf(distance, distance, parts[channel].squares);
  }
  const float inverse_deviation = rsqrtf(add_warps<1>(variances) / size + problem.eps);
  if (threadIdx.x != 0) return;

  for (int channel = first; channel < end; channel += blockDim.y) {
    const ChannelAffine map{mean - read(problem.shift, own + channel, 0.0f),
                            inverse_deviation * read(problem.weight, channel, 1.0f),
                            read(problem.bias, channel, 0.0f)};
    workspace.maps[own + channel] = map;
    // The largest output magnitude is at a channel's minimum or maximum, or else at SiLU's trough.
    constexpr float kSiluTrough = -1.2784645f;
    const float a = map(parts[channel].minimum), b = map(parts[channel].maximum);
    Packed<float, 4> peaks{a, b, fminf(fmaxf(kSiluTrough, fminf(a, b)), fmaxf(a, b)), 0.0f};
    function.apply(peaks);
    atomicMax(workspace.absmax + sample, quantize::absmax_bits(0, peaks));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    group_norm_apply(const GroupNormProblem problem, const Layout layout, const Workspace workspace,
                     const ActivationFunction function) {
  using Loaded = Vector<T, kWidth>;
  release_dependent_launch();
  const ThreadSlice slice(layout);
  if (slice.is_idle) return;
  ChannelAffine maps[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    maps[j] = workspace.maps[int64_t{slice.sample} * problem.channels + slice.vector * kWidth + j];
  }
  const quantize::Quantizer quantizer(workspace.absmax[slice.sample]);
  if (starts_sample(slice, layout)) problem.scale[slice.sample] = quantizer.scale();

  const auto load = [&](int64_t i) { return Loaded::load(problem.x, i); };
  slice.for_each<kLoads>(load, [&](int64_t i, const Loaded& loaded) {
    const auto inputs = loaded.unpacked();
    Packed<float, kWidth> values;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) values.items[j] = maps[j](to_float(inputs.items[j]));
    function.apply(values);
    Vector<int8_t, kWidth>{quantizer.as_words(values)}.store(problem.q, i);
  });
}

template <class T>
int launch(const GroupNormProblem& problem, cudaStream_t stream) {
  // The pixels are partitioned as for one sample, so the batch size cannot change a result.
  const int vectors = problem.channels / kWidth;
  Layout layout(1, problem.pixels, vectors, kGroupNormParts * divide_up(vectors, 32));
  layout.samples = problem.samples;
  const Workspace workspace(problem, layout);
  const ActivationFunction function(problem.activation);
  const dim3 warps(32, std::min(problem.channels / problem.groups, kMaxWarps));
  group_norm_reduce<T><<<layout.grid(), layout.block(), 0, stream>>>(problem.x, layout, workspace);
  group_norm_finalize<T><<<problem.samples * problem.groups, warps, 0, stream>>>(
      problem, layout, workspace, function);
  group_norm_apply<T>
      <<<layout.grid(), layout.block(), 0, stream>>>(problem, layout, workspace, function);
  return cudaGetLastError();
}

}  // namespace
}  // namespace images

int archfit_ops_group_norm(const GroupNormProblem* problem, void* stream) {
  const auto launch =
      problem->dtype == Dtype::kFloat16 ? images::launch<__half> : images::launch<__nv_bfloat16>;
  return launch(*problem, static_cast<cudaStream_t>(stream));
}

}  // namespace archfit_ops
