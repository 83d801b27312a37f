// Helpers for calibrated (static) scales: they fold a BatchNorm into a channel's scale and bias,
// and round to int8. Every step rounds as it does in torch, so the CPU gets the same integers.
#pragma once

#include "kernels/numerics.cuh"

namespace archfit_ops {

// One channel's BatchNorm parameters, not yet converted to float.
struct RawNorm {
  uint32_t mean = 0, variance = 0, weight = 0, bias = 0;

  RawNorm() = default;
  __device__ RawNorm(const ChannelNorm& norm, int channel, int channels) {
    if (norm.mean == nullptr || channel >= channels) return;
    mean = load_bits(norm.mean, norm.dtype, channel);
    variance = load_bits(norm.variance, norm.dtype, channel);
    if (norm.weight == nullptr) return;
    weight = load_bits(norm.weight, norm.dtype, channel);
    bias = load_bits(norm.bias, norm.dtype, channel);
  }

  // Returns the scale and bias that compute norm(x * terms.scale + terms.bias) in one step.
  __device__ ScaleBias fold_into(ScaleBias terms, const ChannelNorm& norm) const {
    if (norm.mean == nullptr) return terms;
    const float deviation = __fsqrt_rn(__fadd_rn(from_bits(variance, norm.dtype), norm.eps));
    const float gain = __fdiv_rn(norm.weight ? from_bits(weight, norm.dtype) : 1.0f, deviation);
    const float centred = __fsub_rn(terms.bias, from_bits(mean, norm.dtype));
    return {__fmul_rn(terms.scale, gain),
            __fadd_rn(__fmul_rn(centred, gain), from_bits(bias, norm.dtype))};
  }
};

// Applies the activation to a value that is in units of the output's scale, and rounds it.
class Saturator {
 public:
  Saturator() = default;
  __device__ Saturator(Activation activation, float inverse_scale) {
    lowest_ = activation == Activation::kIdentity ? -127.0f : 0.0f;
    highest_ = activation == Activation::kRelu6 ? fminf(6.0f * inverse_scale, 127.0f) : 127.0f;
  }

  // Returns the int8 value in the low byte. Adding 1.5 * 2^23 rounds faster than a conversion.
  __device__ uint32_t operator()(float value) const {
    return __float_as_uint(__fadd_rn(fminf(fmaxf(value, lowest_), highest_), 12582912.0f));
  }

 private:
  float lowest_, highest_;
};

// Turns a GEMM's int32 accumulators into an int8 output.
class Requantizer {
 public:
  Requantizer() = default;
  __device__ explicit Requantizer(const Output& output) {
    const Finish& finish = output.finish;
    scale_ = *output.row_scale, inverse_ = __frcp_rn(*finish.out_scale);
    residual_gain_ = finish.residual ? __fmul_rn(*finish.residual_scale, inverse_) : 0.0f;
    saturate_ = Saturator(finish.activation, inverse_);
  }

  // Folds the input's scale, the BatchNorm and the output's scale into a column's scale and bias.
  __device__ ScaleBias fold(ScaleBias terms, const RawNorm& raw, const ChannelNorm& norm) const {
    terms = raw.fold_into({__fmul_rn(scale_, terms.scale), terms.bias}, norm);
    return {__fmul_rn(terms.scale, inverse_), __fmul_rn(terms.bias, inverse_)};
  }

  __device__ uint32_t operator()(int32_t sum, ScaleBias folded) const {
    return saturate_(scaled(sum, folded));
  }

  __device__ uint32_t operator()(int32_t sum, ScaleBias folded, float residual) const {
    return saturate_(__fadd_rn(scaled(sum, folded), __fmul_rn(residual, residual_gain_)));
  }

 private:
  __device__ static float scaled(int32_t sum, ScaleBias folded) {
    return __fadd_rn(__fmul_rn(__int2float_rn(sum), folded.scale), folded.bias);
  }

  float scale_, inverse_, residual_gain_;
  Saturator saturate_;
};

// Returns one of a word's four int8 values as a float. Placing it in the mantissa is faster than an
// int-to-float conversion.
__device__ inline float byte_to_float(uint32_t word, int index) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + index)) - 8388736.0f;
}

}  // namespace archfit_ops
