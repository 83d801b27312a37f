// The operators of BatchNorm in training, forward and backward.
#include <torch/library.h>

#include "bindings/images.h"

namespace archfit_ops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

void check_batch(const Tensor& x, const char* name) {
  check_image(x, name);
  TORCH_CHECK_VALUE(x.size(1) % kBatchNormChannels == 0 && x.numel() > x.size(1), name, " is ",
                    x.sizes(), ", but its channels must be a multiple of ", kBatchNormChannels,
                    ", with more than one value in each; use torch's batch_norm");
}

Tensor workspace_for(const Gpu& gpu, int64_t samples, int64_t channels) {
  return gpu.empty({4 * channels * (samples + 1) + samples + kBatchNormWorkspace}, at::kFloat);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> batch_norm(
    const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
    const MaybeTensor& running_mean, const MaybeTensor& running_var, double momentum, double eps,
    bool relu, bool quantize) {
  check_batch(x, "x");
  const Dtype dtype = float_dtype(x.scalar_type(), "x");
  const int64_t channels = x.size(1), samples = quantize ? x.size(0) : 1;
  TORCH_CHECK_VALUE(
      weight.has_value() == bias.has_value() && running_mean.has_value() == running_var.has_value(),
      "weight and bias come together, as do running_mean and running_var");
  const auto parameter_dtype = weight.value_or(running_mean.value_or(x)).scalar_type();
  const auto vector = [&](const MaybeTensor& tensor, const char* name) -> void* {
    if (!tensor) return nullptr;
    check_like(*tensor, name, {channels}, parameter_dtype, x);
    TORCH_CHECK_VALUE(tensor->is_contiguous(), name, " must be contiguous");
    return const_cast<void*>(tensor->const_data_ptr());
  };

  const Gpu gpu(x.device());
  const Tensor dense = as_image(x), workspace = workspace_for(gpu, samples, channels);
  const Tensor y = gpu.empty(x.sizes(), x.scalar_type(), kChannelsLast);
  const Tensor normalized = gpu.empty(x.sizes(), at::kChar, kChannelsLast);
  const Tensor saved = gpu.empty({2, channels}, at::kFloat);
  const Tensor mask = gpu.empty({relu ? x.numel() / 8 : 0}, at::kByte);
  const Tensor q = gpu.image_if_wanted(quantize, x.sizes(), at::kChar);
  const Tensor scale = gpu.empty({quantize ? samples : 0}, at::kFloat);
  const int64_t pixels = x.numel() / channels;
  gpu.launch(batch_norm_kernels().find({pixels, channels}, gpu.capability())->kernel,
             {dense.const_data_ptr(), vector(weight, "weight"), vector(bias, "bias"),
              vector(running_mean, "running_mean"), vector(running_var, "running_var"),
              y.data_ptr(), normalized.data_ptr<int8_t>(), saved.data_ptr<float>(),
              relu ? mask.data_ptr<uint8_t>() : nullptr, quantize ? q.data_ptr<int8_t>() : nullptr,
              scale.data_ptr<float>(), workspace.data_ptr<float>(), pixels / samples,
              int32_t(samples), int32_t(channels), float(momentum), float(eps), dtype,
              float_dtype(parameter_dtype, "the parameters")});
  return {y, normalized, saved, mask, q, scale};
}

std::tuple<Tensor, Tensor, Tensor> batch_norm_gradients(
    const Tensor& grad, const Tensor& normalized, const Tensor& saved, const MaybeTensor& mask,
    at::ScalarType parameter_dtype, bool input_wanted) {
  check_batch(grad, "grad");
  const Dtype dtype = float_dtype(grad.scalar_type(), "grad");
  const int64_t channels = grad.size(1), pixels = grad.numel() / channels;
  check_like(normalized, "normalized", grad.sizes(), at::kChar, grad);
  check_like(saved, "saved", {2, channels}, at::kFloat, grad);
  if (mask) check_like(*mask, "mask", {grad.numel() / 8}, at::kByte, grad);

  const Gpu gpu(grad.device());
  const Tensor dense = as_image(grad), values = as_image(normalized), terms = saved.contiguous();
  const Tensor bits = mask ? mask->contiguous() : Tensor();
  const Tensor workspace = workspace_for(gpu, 1, channels);
  const Tensor grad_x = gpu.image_if_wanted(input_wanted, grad.sizes(), grad.scalar_type());
  const Tensor grad_weight = gpu.empty({channels}, parameter_dtype);
  const Tensor grad_bias = gpu.empty({channels}, parameter_dtype);
  gpu.launch(
      batch_norm_backward_kernels().find({pixels, channels}, gpu.capability())->kernel,
      {dense.const_data_ptr(), values.const_data_ptr<int8_t>(), terms.const_data_ptr<float>(),
       mask ? bits.const_data_ptr<uint8_t>() : nullptr, input_wanted ? grad_x.data_ptr() : nullptr,
       grad_weight.data_ptr(), grad_bias.data_ptr(), workspace.data_ptr<float>(), pixels,
       int32_t(channels), dtype, float_dtype(parameter_dtype, "parameter_dtype")});
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("batch_norm", batch_norm);
  m.impl("batch_norm_gradients", batch_norm_gradients);
}

}  // namespace archfit_ops
