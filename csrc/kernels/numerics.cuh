// Element types and the output formula that every kernel family shares.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/problems.h"

namespace archfit_ops {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packed {
  T items[kCount];
};

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(__half value) { return __half2float(value); }
__device__ inline float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

__device__ inline void round_into(float& to, float value) { to = value; }
__device__ inline void round_into(__half& to, float value) { to = __float2half_rn(value); }
__device__ inline void round_into(__nv_bfloat16& to, float value) {
  to = __float2bfloat16_rn(value);
}

// Calls `visit` with a value of the type that `dtype` names.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ auto with_dtype(Dtype dtype, Visitor visit) {
  if (dtype == Dtype::kBfloat16) return visit(__nv_bfloat16{});
  if (dtype == Dtype::kFloat16) return visit(__half{});
  return visit(float{});
}

// load_bits and from_bits read a value of any float type in two steps, because converting it right
// away would stall on the load.
__device__ inline uint32_t load_bits(const void* values, Dtype dtype, int index) {
  return dtype == Dtype::kFloat32 ? static_cast<const uint32_t*>(values)[index]
                                  : static_cast<const uint16_t*>(values)[index];
}

__device__ inline float from_bits(uint32_t bits, Dtype dtype) {
  if (dtype == Dtype::kFloat16) return to_float(__ushort_as_half(bits));
  return __uint_as_float(dtype == Dtype::kFloat32 ? bits : bits << 16);
}

__device__ inline float load_float(const void* values, Dtype dtype, int index) {
  return from_bits(load_bits(values, dtype, index), dtype);
}

__device__ inline void store_float(void* values, Dtype dtype, int index, float value) {
  with_dtype(dtype,
             [&](auto tag) { round_into(static_cast<decltype(tag)*>(values)[index], value); });
}

struct alignas(8) ScaleBias {
  float scale, bias;
};

// A column's scale and bias, with the bias not yet converted to float.
struct RawScaleBias {
  float scale = 0.0f;
  uint32_t bias = 0;

  RawScaleBias() = default;
  __device__ RawScaleBias(const Output& output, int column, int columns, int group = 0) {
    if (column >= columns) return;
    const int index = group * columns + column;
    scale = output.column_scale[index * output.column_scale_step];
    if (output.bias != nullptr) bias = load_bits(output.bias, output.bias_dtype, index);
  }

  __device__ ScaleBias convert(const Output& output) const {
    if (output.bias == nullptr) return {scale, -0.0f};  // adding -0 changes no value
    return {scale, from_bits(bias, output.bias_dtype)};
  }
};

__device__ inline float load_row_scale(const Output& output, int row, int rows) {
  return row < rows ? output.row_scale[row / output.rows_per_scale] : 0.0f;
}

// The _rn intrinsics are never contracted into a fused multiply-add, so each step rounds as it does
// in the plain-torch reference.
__device__ inline float rescale(int32_t accumulator, float row_scale, ScaleBias column) {
  const float scaled = __fmul_rn(__fmul_rn(__int2float_rn(accumulator), row_scale), column.scale);
  return __fadd_rn(scaled, column.bias);
}

}  // namespace archfit_ops
