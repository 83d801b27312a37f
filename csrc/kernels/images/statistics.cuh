// The first pass of a norm over images, which finds each channel's sums, minimum and maximum.
#pragma once

#include "kernels/images/channel_sums.cuh"

namespace archfit_ops::images {

// The sums are of differences from one of the channel's values, so a large mean costs no precision.
struct alignas(16) Statistics {
  float sum, squares, minimum, maximum;

  __device__ static Statistics none() { return {0.0f, 0.0f, INFINITY, -INFINITY}; }
  __device__ void add(const Statistics& other) {
    sum += other.sum, squares += other.squares;
    minimum = fminf(minimum, other.minimum), maximum = fmaxf(maximum, other.maximum);
  }
};

// Writes the statistics of this block's part. Differences are taken from `origin_pixel`'s values.
template <class T, int kLoads>
__device__ __forceinline__ void write_part_statistics(const void* x, int64_t origin_pixel,
                                                      const Layout& layout,
                                                      const ThreadSlice& slice, Statistics* parts) {
  using Loaded = Vector<T, kWidth>;
  const auto origin =
      Loaded::load(x, origin_pixel * layout.vectors + (slice.is_idle ? 0 : slice.vector))
          .unpacked();
  Statistics own[kWidth];
#pragma unroll
  for (Statistics& statistics : own) statistics = Statistics::none();
  slice.for_each<kLoads>([&](int64_t i) { return Loaded::load(x, i); },
                         [&](int64_t, const Loaded& loaded) {
                           const auto values = loaded.unpacked();
#pragma unroll
                           for (int j = 0; j < kWidth; ++j) {
                             const float value = to_float(values.items[j]);
                             const float distance = value - to_float(origin.items[j]);
                             own[j].add({distance, distance * distance, value, value});
                           }
                         });
  write_part(own, layout, slice, parts);
}

}  // namespace archfit_ops::images
