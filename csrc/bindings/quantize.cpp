#include <torch/library.h>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {
namespace {

using at::Tensor;

std::tuple<Tensor, Tensor> quantize(const Tensor& x, bool per_row) {
  const Dtype dtype = float_dtype(x.scalar_type(), "x");
  TORCH_CHECK_VALUE(!per_row || x.dim() > 0, "x needs a dimension to have rows");
  const Gpu gpu(x.device());
  const Tensor dense = x.contiguous();
  Tensor q = gpu.empty(x.sizes(), at::kChar);
  Tensor scale = gpu.empty(per_row ? row_shape(x) : at::IntArrayRef(), at::kFloat);
  if (x.numel() == 0) return {q, scale.zero_()};

  const int64_t rows = scale.numel(), columns = x.numel() / rows;
  TORCH_CHECK_VALUE(rows <= INT32_MAX, "x has ", rows, " rows; split it into parts of under 2^31");
  const Tensor workspace =
      columns > kMaxShortRow ? gpu.empty({rows + kQuantizeWorkspace}, at::kInt) : Tensor();
  auto* words = workspace.defined() ? static_cast<uint32_t*>(workspace.data_ptr()) : nullptr;
  gpu.launch(quantize_kernels().find({rows, columns}, gpu.capability())->kernel,
             {dense.const_data_ptr(), q.data_ptr<int8_t>(), scale.data_ptr<float>(), words, rows,
              columns, dtype});
  return {q, scale};
}

Tensor dequantize(const Tensor& q, const Tensor& scale, at::ScalarType out_dtype) {
  check_int8(q, "q");
  check_scale(scale, "scale", row_shape(q), q);
  const Dtype dtype = float_dtype(out_dtype, "dtype");
  const Gpu gpu(q.device());
  const Tensor dense = q.contiguous(), scales = scale.contiguous();
  Tensor x = gpu.empty(q.sizes(), out_dtype);
  if (x.numel() == 0) return x;
  gpu.launch(archfit_ops_dequantize,
             {dense.const_data_ptr<int8_t>(), scales.const_data_ptr<float>(), x.data_ptr(),
              scale.numel(), q.numel() / scale.numel(), dtype});
  return x;
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("quantize", quantize);
  m.impl("dequantize", dequantize);
}

}  // namespace archfit_ops
