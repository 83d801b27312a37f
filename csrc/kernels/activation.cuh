// Fast activation functions, for results that are then rounded to 16 bits. They differ from torch's
// by at most one 16-bit rounding step, and take half the instructions.
#pragma once

#include "kernels/numerics.cuh"

namespace archfit_ops {

// SiLU and both GELUs are x * sigmoid(x * p(x^2)), each for its own polynomial p.
class ActivationFunction {
 public:
  ActivationFunction() = default;

  explicit ActivationFunction(Activation kind) : kind_(kind) {
    // GELU's polynomial is a minimax fit over |x| <= 6, where the result is off by 1.2e-6 at most.
    // Beyond that range it keeps growing, so the sigmoid stays at 0 or 1.
    constexpr double kGelu[kTerms] = {1.595737473,     7.272434078e-2, -9.615995631e-5,
                                      -1.036595568e-4, 7.200929889e-6, -2.299364431e-7,
                                      2.926269574e-9};
    for (int i = 0; i < kTerms; ++i) terms_[i] = kGelu[i] * kMinusLog2E;
  }

  __device__ bool is_identity() const { return kind_ == Activation::kIdentity; }

  // Calls `use` with the activation as a scalar function. It does nothing for the identity.
  template <class Use>
  __device__ __forceinline__ void with_function(Use use) const {
    if (kind_ == Activation::kRelu) {
      use([](float x) { return x < 0.0f ? 0.0f : x; });  // keeps NaN
    } else if (kind_ == Activation::kSilu) {
      use([](float x) { return gated(x, kMinusLog2E); });
    } else if (kind_ == Activation::kGeluTanh) {
      constexpr float kSlope = 1.5957691216057308 * kMinusLog2E, kCubic = kSlope * 0.044715;
      use([](float x) { return gated(x, fmaf(x * x, kCubic, kSlope)); });
    } else if (!is_identity()) {
      use([this](float x) { return gated(x, polynomial(x * x)); });
    }
  }

  template <int kCount>
  __device__ __forceinline__ void apply(Packed<float, kCount>& values) const {
    with_function([&](auto of) {
#pragma unroll
      for (float& x : values.items) x = of(x);
    });
  }

 private:
  static constexpr int kTerms = 7;
  static constexpr float kMinusLog2E = -1.4426950408889634f;

  __device__ float polynomial(float square) const {
    float sum = terms_[kTerms - 1];
#pragma unroll
    for (int i = kTerms - 2; i >= 0; --i) sum = fmaf(sum, square, terms_[i]);
    return sum;
  }

  // x / (1 + 2^(x * slope))
  __device__ static float gated(float x, float slope) {
    float power, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * slope));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0f + power));
    return x * reciprocal;
  }

  Activation kind_;
  float terms_[kTerms];
};

}  // namespace archfit_ops
