// The convolution's operators.
#include <torch/library.h>

#include "bindings/convolution.h"
#include "bindings/quantize.h"

namespace archfit_ops {
namespace {

using at::IntArrayRef;
using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Tensor conv2d(const Tensor& q, const Tensor& scale, const Tensor& w_q, const Tensor& w_scale,
              const MaybeTensor& bias, IntArrayRef stride, IntArrayRef padding,
              IntArrayRef dilation, at::ScalarType out_dtype) {
  const Convolution convolution(q, w_q, stride, padding, dilation);
  check_scale(scale, "scale", {scale.numel() == 1 ? 1 : q.size(0)}, q);
  return convolution.run(Scaling(scale, w_scale, bias, out_dtype, w_q.size(0)), out_dtype, {});
}

Tensor static_conv2d(const Tensor& q, const Tensor& scale, const Tensor& w_q, const Tensor& w_scale,
                     const MaybeTensor& bias, IntArrayRef stride, IntArrayRef padding,
                     IntArrayRef dilation, at::TensorList norm, double eps,
                     const MaybeTensor& residual, const MaybeTensor& residual_scale,
                     c10::string_view activation, const Tensor& out_scale) {
  const Convolution convolution(q, w_q, stride, padding, dilation);
  check_like(scale, "scale", {}, at::kFloat, q);
  const ImageFinish finish(q, convolution.shape(), norm, eps, residual, residual_scale, activation,
                           out_scale);
  return convolution.run(Scaling(scale, w_scale, bias, at::kFloat, w_q.size(0)), at::kChar,
                         finish.get());
}

// Quantizes the input and the weight, and convolves them, in one call. An operand that comes with
// its scale is int8 already.
std::tuple<Tensor, Tensor, Tensor> quantize_conv2d(const Tensor& x, const MaybeTensor& scale,
                                                   const Tensor& weight, const MaybeTensor& w_scale,
                                                   const MaybeTensor& bias, IntArrayRef stride,
                                                   IntArrayRef padding, IntArrayRef dilation,
                                                   at::ScalarType out_dtype) {
  const auto [q, q_scale] = scale ? std::tuple(x, *scale) : quantize_samples(x, "x");
  const auto [w_q, w_q_scale] =
      w_scale ? std::tuple(weight, *w_scale) : quantize_samples(weight, "weight");
  Tensor y = conv2d(q, q_scale, w_q, w_q_scale, bias, stride, padding, dilation, out_dtype);
  if (scale) return {y, x.new_empty({0}), scale->new_empty({0})};
  return {y, q, q_scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("conv2d", conv2d);
  m.impl("static_conv2d", static_conv2d);
  m.impl("quantize_conv2d", quantize_conv2d);
}

}  // namespace archfit_ops
