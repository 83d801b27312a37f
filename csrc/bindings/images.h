// Helpers shared by the operators on channels-last images.
#pragma once

#include <optional>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// Returns the tensor dense, channels-last and aligned. It copies only if it must.
inline at::Tensor as_image(const at::Tensor& tensor) {
  return is_aligned(tensor) ? tensor.contiguous(kChannelsLast) : tensor.clone(kChannelsLast);
}

inline void check_image(const at::Tensor& tensor, const char* name) {
  TORCH_CHECK_VALUE(tensor.dim() == 4, name, " must be [N, C, H, W], not ", tensor.sizes());
  TORCH_CHECK_VALUE(tensor.size(0) <= kMaxExtent && tensor.size(1) <= kMaxExtent, name, " is ",
                    tensor.sizes(), "; split it into parts of at most 2^30 samples and channels");
}

inline void check_pairs(std::initializer_list<at::IntArrayRef> pairs) {
  for (const at::IntArrayRef pair : pairs) {
    TORCH_CHECK_VALUE(pair.size() == 2,
                      "stride, padding and dilation must each be one integer or two");
  }
}

// Checks one spatial dimension, and computes its output size. `ceil_mode` is torch's ceil_mode: the
// last window may overhang the input's end, provided that it starts before that end.
inline Window window_of(int64_t input, int64_t filter, int64_t stride, int64_t padding,
                        int64_t dilation, bool ceil_mode = false) {
  TORCH_CHECK_VALUE(stride > 0 && dilation > 0 && padding >= 0,
                    "stride and dilation must be positive, and padding not negative");
  TORCH_CHECK_VALUE(std::max({input, filter, stride, padding, dilation}) < kMaxExtent / 2,
                    "sizes, stride, padding and dilation must be below 2^29");
  const int64_t span = dilation * (filter - 1) + 1;
  const int64_t room = input + 2 * padding - span + (ceil_mode ? stride - 1 : 0);
  TORCH_CHECK_VALUE(input > 0 && filter > 0 && room >= 0, "a filter spanning ", span,
                    " does not fit an input of ", input, " with padding ", padding);
  const bool starts_late = ceil_mode && room / stride * stride >= input + padding;
  return {int32_t(input),   int32_t(room / stride + 1 - starts_late),
          int32_t(filter),  int32_t(stride),
          int32_t(padding), int32_t(dilation)};
}

// Checks the arguments of a convolution's fused norm, residual and activation, and keeps their
// tensors alive for the launch. `shape` is the shape of the convolution's output.
class ImageFinish {
 public:
  ImageFinish(const at::Tensor& first, at::IntArrayRef shape, at::TensorList norm, double eps,
              const std::optional<at::Tensor>& residual,
              const std::optional<at::Tensor>& residual_scale, c10::string_view activation,
              const std::optional<at::Tensor>& out_scale) {
    TORCH_CHECK_VALUE(norm.size() % 2 == 0 && norm.size() <= 4,
                      "norm must be [], [mean, variance] or [mean, variance, weight, bias]");
    const void* vectors[4] = {};
    for (size_t i = 0; i < norm.size(); ++i) {
      check_like(norm[i], "each tensor of norm", {shape[1]}, norm[0].scalar_type(), first);
      vectors[i] = (norm_[i] = norm[i].contiguous()).const_data_ptr();
    }
    const Dtype dtype = norm.empty() ? Dtype::kFloat32 : float_dtype(norm[0].scalar_type(), "norm");
    finish_.norm = {vectors[0], vectors[1], vectors[2], vectors[3], float(eps), dtype};

    TORCH_CHECK_VALUE(
        residual_scale.has_value() == (residual && residual->scalar_type() == at::kChar),
        "residual_scale must be given with an int8 residual, and only then");
    if (residual) {
      check_like(*residual, "residual", shape, residual_scale ? at::kChar : first.scalar_type(),
                 first);
      finish_.residual = (residual_ = as_image(*residual)).const_data_ptr();
    }
    finish_.residual_scale = scalar_pointer(residual_scale, "residual_scale", first);
    finish_.out_scale = scalar_pointer(out_scale, "out_scale", first);

    TORCH_CHECK_VALUE(activation == "identity" || activation == "relu" || activation == "relu6",
                      "activation must be identity, relu or relu6, not ", activation);
    finish_.activation = activation == "relu6" ? Activation::kRelu6 : activation_named(activation);
  }

  const Finish& get() const { return finish_; }

 private:
  static const float* scalar_pointer(const std::optional<at::Tensor>& scale, const char* name,
                                     const at::Tensor& first) {
    if (!scale) return nullptr;
    check_like(*scale, name, {}, at::kFloat, first);
    return scale->const_data_ptr<float>();
  }

  at::Tensor norm_[4], residual_;
  Finish finish_{};
};

}  // namespace archfit_ops
