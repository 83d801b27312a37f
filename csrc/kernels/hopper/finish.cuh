// Epilogue policies ("finishers") for the operations that follow scaling. They work on values
// already rounded to the output type, as the unfused operators would.
#pragma once

#include <cmath>

#include "kernels/activation.cuh"
#include "kernels/halves.cuh"

namespace archfit_ops::hopper {

struct NoFinish {
  static constexpr bool kFuses = false;

  void describe(const Finish&) {}

  template <class T>
  __device__ __forceinline__ uint32_t round_pair(float2 values) const {
    return pack(T{}, values.x, values.y);
  }
};

// Applies an activation, and then adds a residual. It has kernels of its own, so that plain matmuls
// carry none of its code.
class ActivateAndAdd {
 public:
  static constexpr bool kFuses = true;

  void describe(const Finish& finish) {
    const bool is_relu = finish.activation == Activation::kRelu;
    floor_ = is_relu ? 0.0f : -INFINITY;
    function_ = ActivationFunction(is_relu ? Activation::kIdentity : finish.activation);
    residual_ = static_cast<const uint16_t*>(finish.residual);
  }

  // Rounds two values and applies ReLU, if that is the activation. ReLU costs one instruction for
  // the pair, so it needs no separate pass over the staged subtile.
  template <class T>
  __device__ __forceinline__ uint32_t round_pair(float2 values) const {
    const uint32_t pair = pack(T{}, values.x, values.y), floor = pack(T{}, floor_, floor_);
    const PairOf<T> larger = __hmax2_nan(reinterpret_cast<const PairOf<T>&>(pair),
                                         reinterpret_cast<const PairOf<T>&>(floor));
    return reinterpret_cast<const uint32_t&>(larger);
  }

  __device__ bool has_residual() const { return residual_ != nullptr; }

  // Prefetches into L2 the residual's cache line that holds this element.
  __device__ void prefetch(int64_t offset) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(residual_ + offset));
  }

  // Applies any other activation and adds the residual, in place on a warp's staged subtile.
  // `place(i)` points to the thread's i-th vector in shared memory, and `offset(i)` is that
  // vector's offset in the output, or negative if it is out of bounds.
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

 private:
  float floor_;
  ActivationFunction function_;
  const uint16_t* residual_;
};

}  // namespace archfit_ops::hopper
