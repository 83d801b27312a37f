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

// activation(y), then times or plus another matrix.
class ActivateAndCombine {
 public:
  static constexpr bool kExists = true;

  // Whether it can serve this output.
  bool describe(const Output& output, int columns) {
    const Finish& finish = output.finish;
    function_ = ActivationFunction(finish.activation);
    other_ = static_cast<const uint16_t*>(finish.other);
    multiplies_ = finish.multiplies, is_needed_ = finish.does_anything();
    return !is_needed_ ||
           (output.dtype != Dtype::kFloat32 && columns % kHalves == 0 && is_aligned(other_, 16));
  }

  __device__ bool is_needed() const { return is_needed_; }
  __device__ bool has_other() const { return other_ != nullptr; }

  // Brings the line of the other matrix that holds this element into L2.
  __device__ void prefetch(int64_t offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(other_ + offset));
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
    if (!has_other()) return;
    Halves others[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      others[i] = offset(i) < 0 ? Halves{} : *reinterpret_cast<const Halves*>(other_ + offset(i));
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      *place(i) = multiplies_ ? combine<T, true>(*place(i), others[i])
                              : combine<T, false>(*place(i), others[i]);
    }
  }

  template <class T>
  __device__ __forceinline__ void apply(T& y, int64_t offset) const {
    Packed<float, 1> value{to_float(y)};
    function_.apply(value);
    round_into(y, value.items[0]);
    if (!has_other()) return;
    const float other = to_float(reinterpret_cast<const T*>(other_)[offset]);
    round_into(y, multiplies_ ? to_float(y) * other : to_float(y) + other);
  }

 private:
  ActivationFunction function_;
  const uint16_t* other_;
  bool multiplies_, is_needed_;
};

}  // namespace archfit_ops::hopper
