// The operators that run between the convolutions of a calibrated model.
#include "bindings/images.h"

#include <torch/library.h>

namespace archfit_ops {
namespace {

using at::IntArrayRef;
using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

std::tuple<Tensor, Tensor> finish_image(const Tensor& x, const MaybeTensor& bias,
                                        at::TensorList norm, double eps,
                                        const MaybeTensor& residual,
                                        const MaybeTensor& residual_scale,
                                        c10::string_view activation, const MaybeTensor& out_scale,
                                        bool keep) {
  check_image(x, "x");
  const Dtype dtype = float_dtype(x.scalar_type(), "x");
  const Dtype bias_dtype = bias ? float_dtype(bias->scalar_type(), "bias") : dtype;
  if (bias) check_like(*bias, "bias", {x.size(1)}, bias->scalar_type(), x);
  const ImageFinish finish(x, x.sizes(), norm, eps, residual, residual_scale, activation,
                           out_scale);
  const Gpu gpu(x.device());
  const Tensor y = gpu.image_if_wanted(keep, x.sizes(), x.scalar_type());
  const Tensor q = gpu.image_if_wanted(out_scale.has_value(), x.sizes(), at::kChar);
  if (x.numel() == 0) return {y, q};

  const Tensor dense = as_image(x), dense_bias = bias ? bias->contiguous() : Tensor();
  const int64_t channels = x.size(1), pixels = x.numel() / channels;
  gpu.launch(finish_image_kernels().find({pixels, channels}, gpu.capability())->kernel,
             {dense.const_data_ptr(), bias ? dense_bias.const_data_ptr() : nullptr,
              keep ? y.data_ptr() : nullptr, out_scale ? q.data_ptr<int8_t>() : nullptr,
              finish.get(), pixels, int32_t(channels), dtype, bias_dtype});
  return {y, q};
}

Tensor max_pool(const Tensor& x, IntArrayRef size, IntArrayRef stride, IntArrayRef padding,
                IntArrayRef dilation, bool ceil_mode) {
  check_image(x, "x");
  const bool is_int8 = x.scalar_type() == at::kChar;
  const Dtype dtype = is_int8 ? Dtype::kInt8 : float_dtype(x.scalar_type(), "x, unless int8,");
  check_pairs({size, stride, padding, dilation});
  const auto window = [&](int i) {
    TORCH_CHECK_VALUE(padding[i] <= size[i] / 2, "padding must be at most half the window's size");
    return window_of(x.size(2 + i), size[i], stride[i], padding[i], dilation[i], ceil_mode);
  };
  const Window height = window(0), width = window(1);
  const int64_t batch = x.size(0), channels = x.size(1);
  TORCH_CHECK_VALUE(channels * (x.size(3) + 1) <= kMaxExtent,
                    "a line of x has over 2^30 values; split the image");
  const Gpu gpu(x.device());
  Tensor y =
      gpu.empty({batch, channels, height.output, width.output}, x.scalar_type(), kChannelsLast);
  if (y.numel() == 0) return y;
  const Tensor dense = as_image(x);
  gpu.launch(
      max_pool_kernels().find({y.numel() / channels, channels, size[1]}, gpu.capability())->kernel,
      {dense.const_data_ptr(), y.data_ptr(), batch, int32_t(channels), height, width, dtype});
  return y;
}

std::tuple<Tensor, Tensor> group_norm_quantize(const Tensor& x, const MaybeTensor& shift,
                                               const MaybeTensor& weight, const MaybeTensor& bias,
                                               int64_t groups, double eps,
                                               c10::string_view activation) {
  check_image(x, "x");
  check_half(x);
  const int64_t samples = x.size(0), channels = x.size(1);
  TORCH_CHECK_VALUE(groups > 0 && channels % groups == 0 && channels % kBatchNormChannels == 0 &&
                        x.size(2) * x.size(3) * channels > 0 &&
                        samples * channels <= kMaxExtent / kGroupNormParts,
                    "x is ", x.sizes(), ", but it needs pixels, and channels in multiples of ",
                    kBatchNormChannels, " and of its ", groups,
                    " groups, at most 2^23 in all its samples; use torch's group_norm");
  TORCH_CHECK_VALUE(activation == "identity" || activation == "relu" || activation == "silu",
                    "activation must be identity, relu or silu, not ", activation);
  const auto dense = [&](const MaybeTensor& tensor, const char* name, at::IntArrayRef shape) {
    if (tensor) check_like(*tensor, name, shape, x.scalar_type(), x);
    return tensor ? tensor->contiguous() : Tensor();
  };
  const auto data = [](const Tensor& tensor) {
    return tensor.defined() ? tensor.const_data_ptr() : nullptr;
  };
  const Tensor shifts = dense(shift, "shift", {samples, channels});
  const Tensor weights = dense(weight, "weight", {channels}),
               biases = dense(bias, "bias", {channels});

  const Gpu gpu(x.device());
  const Tensor q = gpu.empty(x.sizes(), at::kChar, kChannelsLast),
               scale = gpu.empty({samples}, at::kFloat);
  if (samples == 0) return {q, scale};
  const Tensor image = as_image(x);
  const Tensor workspace =
      gpu.empty({samples * (4 * channels * (kGroupNormParts + 1) + 1)}, at::kFloat);
  gpu.launch(archfit_ops_group_norm,
             {data(image), data(shifts), data(weights), data(biases), q.data_ptr<int8_t>(),
              scale.data_ptr<float>(), workspace.data_ptr<float>(), x.size(2) * x.size(3),
              int32_t(samples), int32_t(channels), int32_t(groups), float(eps),
              activation_named(activation), float_dtype(x.scalar_type(), "x")});
  return {q, scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("finish_image", finish_image);
  m.impl("group_norm_quantize", group_norm_quantize);
  m.impl("max_pool", max_pool);
}

}  // namespace archfit_ops
