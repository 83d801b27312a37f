#include <torch/library.h>

#include "bindings/product.h"

namespace archfit_ops {
namespace {

using at::Tensor;

Tensor linear(const Tensor& q, const Tensor& scale, const Tensor& w_q, const Tensor& w_scale,
              const std::optional<Tensor>& bias, at::ScalarType out_dtype) {
  check_operands(q, w_q);
  TORCH_CHECK_VALUE(q.dim() > 0 && w_q.dim() == 2 && q.size(-1) == w_q.size(1),
                    "q must be [..., K] and w_q [N, K], not ", q.sizes(), " and ", w_q.sizes());
  check_depth(w_q.size(1));
  check_scale(scale, "scale", row_shape(q), q);
  const Gpu gpu(q.device());
  const Scaling scaling(scale, w_scale, bias, out_dtype, w_q.size(0));

  at::DimVector shape(q.sizes());
  shape.back() = w_q.size(0);
  Tensor y = gpu.empty(shape, out_dtype);
  if (y.numel() > 0)
    multiply(gpu, as_operand(q), as_operand(w_q), scaling.into(y.data_ptr(), 0, 1));
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) { m.impl("linear", linear); }

}  // namespace archfit_ops
