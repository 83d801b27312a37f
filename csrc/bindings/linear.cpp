// The operators of Linear layers.
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "bindings/gemm.h"
#include "bindings/quantize.h"

namespace archfit_ops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

void check_linear(const Tensor& q, const Tensor& scale, const Tensor& w_q) {
  check_operands(q, w_q);
  TORCH_CHECK_VALUE(q.dim() > 0 && w_q.dim() == 2 && q.size(-1) == w_q.size(1),
                    "q must be [..., K] and w_q [N, K], not ", q.sizes(), " and ", w_q.sizes());
  check_depth(w_q.size(1));
  check_scale(scale, "scale", row_shape(q), q);
}

// A matmul whose output is allocated and whose operands are copied, so only the launch remains.
struct PreparedMatmul {
  Scaling scaling;
  Tensor w, y;

  PreparedMatmul(const Gpu& gpu, const Tensor& q, const Tensor& scale, const Tensor& w_q,
                 const Tensor& w_scale, const MaybeTensor& bias, at::ScalarType out_dtype)
      : scaling(scale, w_scale, bias, out_dtype, w_q.size(0)), w(as_operand(w_q)) {
    at::DimVector shape(q.sizes());
    shape.back() = w_q.size(0);
    y = gpu.empty(shape, out_dtype);
  }

  Output output() const { return scaling.describe_output(y.data_ptr(), 0, 1); }
};

Tensor linear(const Tensor& q, const Tensor& scale, const Tensor& w_q, const Tensor& w_scale,
              const MaybeTensor& bias, at::ScalarType out_dtype) {
  check_linear(q, scale, w_q);
  const Gpu gpu(q.device());
  const PreparedMatmul matmul(gpu, q, scale, w_q, w_scale, bias, out_dtype);
  if (matmul.y.numel() > 0) multiply(gpu, as_operand(q), matmul.w, matmul.output());
  return matmul.y;
}

Tensor quantize_linear(const Tensor& x, const Tensor& w_q, const Tensor& w_scale,
                       const MaybeTensor& bias, bool rotate) {
  const auto [q, scale] = quantize_rows(x, rotate);
  return linear(q, scale, w_q, w_scale, bias, x.scalar_type());
}

// Runs several matmuls on one input. They are launched back to back, so that they can overlap.
std::vector<Tensor> sibling_linears(const Tensor& q, const Tensor& scale, at::TensorList w_qs,
                                    at::TensorList w_scales, const c10::List<MaybeTensor>& biases,
                                    at::ScalarType out_dtype) {
  TORCH_CHECK_VALUE(w_qs.size() == w_scales.size() && w_qs.size() == biases.size(),
                    "w_qs, w_scales and biases must have one entry for each layer");
  for (const Tensor& w_q : w_qs) check_linear(q, scale, w_q);
  const Gpu gpu(q.device());
  std::vector<PreparedMatmul> matmuls;
  for (size_t i = 0; i < w_qs.size(); ++i) {
    matmuls.emplace_back(gpu, q, scale, w_qs[i], w_scales[i], biases.get(i), out_dtype);
  }
  const Tensor a = as_operand(q);
  std::vector<Tensor> results;
  bool follows_sibling = false;
  for (const PreparedMatmul& matmul : matmuls) {
    results.push_back(matmul.y);
    if (matmul.y.numel() == 0) continue;
    multiply(gpu, a, matmul.w, matmul.output(), linear_kernels(), follows_sibling);
    follows_sibling = true;
  }
  return results;
}

void finish_separately(Tensor& y, Activation activation, const Tensor& residual) {
  const c10::AutoGradMode no_gradient(false);
  if (activation == Activation::kRelu) y.relu_();
  if (activation == Activation::kGelu) at::gelu_(y);
  if (activation == Activation::kGeluTanh) at::gelu_(y, "tanh");
  if (activation == Activation::kSilu) at::silu_(y);
  if (residual.defined()) y.add_(residual);
}

Tensor finished_linear(const Tensor& q, const Tensor& scale, const Tensor& w_q,
                       const Tensor& w_scale, const MaybeTensor& bias, at::ScalarType out_dtype,
                       c10::string_view activation, const MaybeTensor& residual) {
  check_linear(q, scale, w_q);
  const Gpu gpu(q.device());
  PreparedMatmul matmul(gpu, q, scale, w_q, w_scale, bias, out_dtype);
  if (residual) check_like(*residual, "residual", matmul.y.sizes(), out_dtype, q);
  const Tensor dense = residual ? residual->contiguous() : Tensor();
  Output output = matmul.output();
  output.finish.residual = residual ? dense.const_data_ptr() : nullptr;
  output.finish.activation = activation_named(activation);
  if (matmul.y.numel() == 0) return matmul.y;

  const bool is_fused = finished_linear_kernels().serves(gpu.capability()) &&
                        out_dtype != at::kFloat && w_q.size(0) % 8 == 0 &&
                        (!residual || is_aligned(dense));
  multiply(gpu, as_operand(q), matmul.w, output,
           is_fused ? finished_linear_kernels() : linear_kernels());
  if (!is_fused) finish_separately(matmul.y, output.finish.activation, dense);
  return matmul.y;
}

// Quantizes x's columns into rows, as the operands of the backward matmuls.
std::tuple<Tensor, Tensor> quantize_columns(const Tensor& x, const MaybeTensor& row_scale) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x must be a matrix, not ", x.sizes());
  const int64_t rows = x.size(0), columns = x.size(1), even = columns + columns % 2;
  TORCH_CHECK_VALUE(rows <= kMaxExtent && columns <= kMaxExtent, "x is ", x.sizes(),
                    "; split it into parts of at most 2^30 rows and columns");
  if (row_scale) check_int8(x, "x"), check_like(*row_scale, "row_scale", {rows}, at::kFloat, x);
  const Dtype dtype = row_scale ? Dtype::kFloat32 : float_dtype(x.scalar_type(), "x");
  if (even != columns) {
    const auto [q, scale] = quantize_columns(at::constant_pad_nd(x, {0, 1}), row_scale);
    return {q.narrow(0, 0, columns), scale.narrow(0, 0, columns)};
  }
  const Gpu gpu(x.device());
  const Tensor q = gpu.empty({columns, (rows + 63) / 64 * 64}, at::kChar);
  const Tensor scale = gpu.empty({columns}, at::kFloat), workspace = gpu.empty({columns}, at::kInt);
  if (x.numel() == 0) return {q, scale.zero_()};
  const Tensor dense = is_aligned(x) ? x.contiguous() : x.clone(at::MemoryFormat::Contiguous);
  const Tensor scales = row_scale ? row_scale->contiguous() : Tensor();
  gpu.launch(
      quantize_columns_kernels().find({rows, columns}, gpu.capability())->kernel,
      {dense.const_data_ptr(), row_scale ? scales.const_data_ptr<float>() : nullptr,
       q.data_ptr<int8_t>(), scale.data_ptr<float>(), static_cast<uint32_t*>(workspace.data_ptr()),
       int32_t(rows), int32_t(columns), dtype});
  return {q, scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("linear", linear);
  m.impl("quantize_linear", quantize_linear);
  m.impl("sibling_linears", sibling_linears);
  m.impl("finished_linear", finished_linear);
  m.impl("quantize_columns", quantize_columns);
}

}  // namespace archfit_ops
