// The epilogue's policies for what follows scaling. They work on rounded values, as the separate
// operators would.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/halves.cuh"
#include "kernels/hopper/tiling.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops::hopper {

struct NoFinish {
  static constexpr bool kExists = false;

  bool describe(const Output& output, int) { return !output.finish.does_anything(); }
};

// activation(y), then plus a residual.
class ActivateAndAdd {
 public:
  static constexpr bool kExists = true;

  // Whether it can serve this output.
  bool describe(const Output& output, int columns) {
    const Finish& finish = output.finish;
    function_ = ActivationFunction(finish.activation);
    residual_ = static_cast<const uint16_t*>(finish.residual);
    is_needed_ = finish.does_anything();
    return !is_needed_ ||
           (output.dtype != Dtype::kFloat32 && columns % kHalves == 0 && is_aligned(residual_, 16));
  }

  __device__ bool is_needed() const { return is_needed_; }
  __device__ bool has_residual() const { return residual_ != nullptr; }

  // Brings the line of the residual that holds this element into L2.
  __device__ void prefetch(int64_t offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(residual_ + offset));
  }

  // A warp's staged piece. `place(i)` is the thread's i-th vector in shared memory, and `offset(i)`
  // its position in the output, or negative beyond it.
  template <class T, int kVectors, class Place, class Offset>
  __device__ __forceinline__ void apply_to_staged(Place place, Offset offset) const {
    if (!function_.is_identity()) {
#pragma unroll 1
      for (int i = 0; i < kVectors; ++i) {
        Floats values = widen<T>(*place(i));
        function_.apply(values);
        *place(i) = narrow<T>(values);
      }
    }
    if (!has_residual()) return;
    Halves residuals[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      residuals[i] =
          offset(i) < 0 ? Halves{} : *reinterpret_cast<const Halves*>(residual_ + offset(i));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      *place(i) = combine<T, false>(*place(i), residuals[i]);
    }
  }

  template <class T>
  __device__ __forceinline__ void apply(T& y, int64_t offset) const {
    Packed<float, 1> value{to_float(y)};
    function_.apply(value);
    round_into(y, value.items[0]);
    if (!has_residual()) return;
    const float residual = to_float(reinterpret_cast<const T*>(residual_)[offset]);
    round_into(y, to_float(y) + residual);
  }

 private:
  ActivationFunction function_;
  const uint16_t* residual_;
  bool is_needed_;
};

}  // namespace archfit_ops::hopper
