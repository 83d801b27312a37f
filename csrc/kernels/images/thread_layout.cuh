// How the kernels on channels-last images divide their work. A thread keeps the same few channels
// and loops over pixels, so the per-channel values stay in its registers.
#pragma once

#include <algorithm>

#include "kernels/launch.cuh"
#include "kernels/numerics.cuh"

namespace archfit_ops::images {

constexpr int kThreads = 256;

// A block takes a part of one sample's pixels, and up to 32 vectors of their channels.
struct Layout {
  int64_t pixels;  // of one sample
  int samples, vectors, across, down, tiles, parts;

  // Aims for `blocks` blocks, but makes none so small that its set-up would outweigh its work.
  Layout(int samples, int64_t pixels, int vectors, int blocks)
      : pixels(pixels), samples(samples), vectors(vectors) {
    constexpr int kMinPixelsPerThread = 8;
    tiles = divide_up(vectors, 32);
    across = divide_up(vectors, tiles);
    down = kThreads / across;
    parts = std::clamp<int64_t>(blocks / tiles / samples, 1,
                                divide_up<int64_t>(pixels, down * kMinPixelsPerThread));
  }

  __host__ __device__ int all_parts() const { return samples * parts; }
  dim3 grid() const { return dim3(all_parts() * tiles); }
  dim3 block() const { return dim3(across, down); }
};

// The vectors that one thread handles: the same channels of a strided range of pixels.
struct ThreadSlice {
  int part, sample, vector;
  bool is_idle;  // the last tile of channels may not be full
  int64_t first, end, step;

  __device__ explicit ThreadSlice(const Layout& layout)
      : part(blockIdx.x / layout.tiles),
        sample(part / layout.parts),
        vector(blockIdx.x % layout.tiles * layout.across + threadIdx.x),
        is_idle(vector >= layout.vectors) {
    const int64_t pixel = sample * layout.pixels + part % layout.parts * layout.down + threadIdx.y;
    first = pixel * layout.vectors + vector;
    end = is_idle ? 0 : (sample + 1) * layout.pixels * layout.vectors;
    step = int64_t{layout.parts} * layout.down * layout.vectors;
  }

  // Calls use(i, load(i)) for each of the thread's vector indices, with kLoads loads in flight.
  template <int kLoads, class Load, class Use>
  __device__ __forceinline__ void for_each(Load load, Use use) const {
#pragma unroll 1
    for (int64_t start = first; start < end; start += kLoads * step) {
      decltype(load(start)) loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (start + i * step < end) loaded[i] = load(start + i * step);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (start + i * step < end) use(start + i * step, loaded[i]);
      }
    }
  }
};

// A vector of kWidth values. They are held as 32-bit words where possible, or the compiler would
// give each narrow value a register of its own.
template <class T, int kWidth>
struct Vector {
  static constexpr int kSize = sizeof(T) * kWidth;
  using Word = std::conditional_t<kSize % 4 == 0, uint32_t, T>;
  Packed<Word, kSize / sizeof(Word)> words;

  __device__ static Vector load(const void* from, int64_t index) {
    return static_cast<const Vector*>(from)[index];
  }
  __device__ void store(void* to, int64_t index) const { static_cast<Vector*>(to)[index] = *this; }

  __device__ Packed<T, kWidth> unpacked() const {
    Packed<T, kWidth> values;
    memcpy(&values, &words, kSize);
    return values;
  }
  __device__ static Vector of(const Packed<T, kWidth>& values) {
    Vector vector;
    memcpy(&vector.words, &values, kSize);
    return vector;
  }
};

}  // namespace archfit_ops::images
