// Argument checks for CUDA tensors. archfit_ops/operators/fakes.py makes the same checks for
// tensors on other devices.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/problems.h"

namespace archfit_ops {

// The kernels' coordinates are 32-bit. This limit leaves them room to round up to a whole tile.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

inline Dtype float_dtype(at::ScalarType dtype, const char* name) {
  if (dtype == at::kBFloat16) return Dtype::kBfloat16;
  if (dtype == at::kHalf) return Dtype::kFloat16;
  TORCH_CHECK_TYPE(dtype == at::kFloat, name, " must be float32, float16 or bfloat16, not ", dtype);
  return Dtype::kFloat32;
}

inline void check_half(const at::Tensor& x) {
  TORCH_CHECK_TYPE(x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16,
                   "x must be float16 or bfloat16, not ", x.scalar_type(),
                   "; use the separate operators");
}

inline void check_int8(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kChar, name, " must be int8, not ",
                   tensor.scalar_type(), "; make it with quantize_int8");
}

inline void check_device(const at::Tensor& tensor, const char* name, const at::Tensor& first) {
  TORCH_CHECK_VALUE(tensor.device() == first.device(), name, " is on ", tensor.device(),
                    " but the input is on ", first.device(), "; move them to one device");
}

inline void check_scale(const at::Tensor& scale, const char* name, at::IntArrayRef shape,
                        const at::Tensor& first) {
  check_device(scale, name, first);
  TORCH_CHECK_TYPE(scale.scalar_type() == at::kFloat, name, " must be float32, not ",
                   scale.scalar_type());
  TORCH_CHECK_VALUE(scale.dim() == 0 || scale.sizes() == shape, name, " must have shape [] or ",
                    shape, ", not ", scale.sizes());
}

inline void check_like(const at::Tensor& tensor, const char* name, at::IntArrayRef shape,
                       at::ScalarType dtype, const at::Tensor& first) {
  check_device(tensor, name, first);
  TORCH_CHECK_TYPE(tensor.scalar_type() == dtype, name, " must be ", dtype, ", not ",
                   tensor.scalar_type());
  TORCH_CHECK_VALUE(tensor.sizes() == shape, name, " must have shape ", shape, ", not ",
                    tensor.sizes());
}

inline Activation activation_named(c10::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "silu") return Activation::kSilu;
  TORCH_CHECK_VALUE(name == "identity",
                    "activation must be identity, relu, gelu, gelu_tanh or silu, not ", name);
  return Activation::kIdentity;
}

inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kOperandAlignment == 0;
}

inline at::IntArrayRef row_shape(const at::Tensor& tensor) {
  return tensor.sizes().slice(0, std::max<int64_t>(tensor.dim() - 1, 0));
}

}  // namespace archfit_ops
