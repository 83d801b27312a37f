// The operators of a mixture of experts.
#include <torch/library.h>

#include "bindings/gemm.h"

namespace archfit_ops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Tensor grouped_linear(const Tensor& q, const Tensor& scale, const Tensor& w_q,
                      const Tensor& w_scale, const MaybeTensor& bias, const Tensor& boundaries,
                      at::ScalarType out_dtype) {
  check_operands(q, w_q);
  TORCH_CHECK_VALUE(q.dim() == 2 && w_q.dim() == 3 && w_q.size(0) > 0 && q.size(1) == w_q.size(2),
                    "q must be [M, K] and w_q [G, N, K], not ", q.sizes(), " and ", w_q.sizes());
  check_depth(q.size(1));
  const int64_t m = q.size(0), groups = w_q.size(0), n = w_q.size(1);
  check_like(scale, "scale", {m}, at::kFloat, q);
  check_like(w_scale, "w_scale", {groups, n}, at::kFloat, q);
  if (bias) check_like(*bias, "bias", {groups, n}, bias->scalar_type(), q);
  check_like(boundaries, "boundaries", {groups - 1}, at::kInt, q);
  TORCH_CHECK_VALUE(m <= kMaxExtent && groups * n <= kMaxExtent, "there are ", m, " rows and ",
                    groups * n, " columns in all; split them into parts of at most 2^30");

  const Gpu gpu(q.device());
  const Scaling scaling(scale, w_scale.flatten(), bias ? bias->flatten() : bias, out_dtype,
                        groups * n);
  const Tensor y = gpu.empty({m, n}, out_dtype);
  if (y.numel() == 0) return y;
  const Tensor a = as_operand(q), w = as_operand(w_q), starts = boundaries.contiguous();
  const int64_t k = a.size(1);
  const LinearProblem product{a.const_data_ptr<int8_t>(),
                              w.const_data_ptr<int8_t>(),
                              scaling.describe_output(y.data_ptr(), 0, 1),
                              int32_t(m),
                              int32_t(n),
                              int32_t(k)};
  gpu.launch(grouped_linear_kernels().find({m, groups, n, k}, gpu.capability())->kernel,
             {product, starts.const_data_ptr<int32_t>(), int32_t(groups)});
  return y;
}

std::tuple<Tensor, Tensor, Tensor> sort_choices(const Tensor& choices, int64_t experts) {
  TORCH_CHECK_TYPE(choices.scalar_type() == at::kLong, "choices must be int64, not ",
                   choices.scalar_type());
  TORCH_CHECK_VALUE(
      choices.dim() == 2 && choices.numel() <= kMaxExtent && 0 < experts && experts <= kMaxExtent,
      "choices must be a matrix of at most 2^30 among some experts, not ", choices.sizes(),
      " among ", experts);
  const Gpu gpu(choices.device());
  const Tensor dense = choices.contiguous(), tokens = gpu.empty({choices.numel()}, at::kInt);
  const Tensor positions = gpu.empty(choices.sizes(), at::kInt),
               boundaries = gpu.empty({experts - 1}, at::kInt);
  gpu.launch(archfit_ops_sort_choices,
             {dense.const_data_ptr<int64_t>(), tokens.data_ptr<int32_t>(),
              positions.data_ptr<int32_t>(), boundaries.data_ptr<int32_t>(),
              int32_t(choices.numel()), int32_t(choices.size(1)), int32_t(experts)});
  return {tokens, positions, boundaries};
}

Tensor mix_rows(const Tensor& rows, const Tensor& positions, const Tensor& weights) {
  TORCH_CHECK_VALUE(rows.dim() == 2 && positions.dim() == 2 &&
                        std::max({rows.size(0), rows.size(1), positions.size(0),
                                  positions.numel()}) <= kMaxExtent,
                    "rows and positions must be matrices with sizes of at most 2^30, not ",
                    rows.sizes(), " and ", positions.sizes());
  check_like(positions, "positions", positions.sizes(), at::kInt, rows);
  check_like(weights, "weights", positions.sizes(), weights.scalar_type(), rows);
  const Dtype dtype = float_dtype(rows.scalar_type(), "rows"),
              weight_dtype = float_dtype(weights.scalar_type(), "weights");
  const Gpu gpu(rows.device());
  const Tensor y = gpu.empty({positions.size(0), rows.size(1)}, rows.scalar_type());
  if (y.numel() == 0) return y;
  const Tensor dense = rows.contiguous(), places = positions.contiguous(),
               factors = weights.contiguous();
  gpu.launch(archfit_ops_mix_rows,
             {dense.const_data_ptr(), places.const_data_ptr<int32_t>(), factors.const_data_ptr(),
              y.data_ptr(), int32_t(rows.size(0)), int32_t(positions.size(0)),
              int32_t(positions.size(1)), int32_t(rows.size(1)), dtype, weight_dtype});
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("grouped_linear", grouped_linear);
  m.impl("sort_choices", sort_choices);
  m.impl("mix_rows", mix_rows);
}

}  // namespace archfit_ops
