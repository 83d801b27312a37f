// The operators that quantize and dequantize.
#include "bindings/quantize.h"

#include <torch/library.h>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {
namespace {

using at::Tensor;

void check_rotatable(const Tensor& tensor, const char* name) {
  TORCH_CHECK_VALUE(tensor.dim() > 0, name, " needs a dimension to have rows");
  TORCH_CHECK_VALUE(tensor.size(-1) <= kMaxRotatedRow, name, " has rows of ", tensor.size(-1),
                    "; split them into parts of at most 2^30");
}

// `format` must be a layout in which the values that share a scale are contiguous.
std::tuple<Tensor, Tensor> run_quantize(const Tensor& x, at::IntArrayRef scale_shape, bool rotate,
                                        at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  const Dtype dtype = float_dtype(x.scalar_type(), "x");
  const Gpu gpu(x.device());
  const Tensor dense = x.contiguous(format);
  Tensor q = gpu.empty(x.sizes(), at::kChar, format);
  Tensor scale = gpu.empty(scale_shape, at::kFloat);
  if (x.numel() == 0) return {q, scale.zero_()};

  const int64_t rows = scale.numel(), columns = x.numel() / rows;
  TORCH_CHECK_VALUE(rows <= INT32_MAX, "x has ", rows, " rows; split it into parts of under 2^31");
  const Tensor workspace = !rotate && columns > kMaxShortRow
                               ? gpu.empty({rows + kQuantizeWorkspace}, at::kInt)
                               : Tensor();
  auto* words = workspace.defined() ? static_cast<uint32_t*>(workspace.data_ptr()) : nullptr;
  gpu.launch(rotate ? archfit_ops_quantize_rotated
                    : quantize_kernels().find({rows, columns}, gpu.capability())->kernel,
             {dense.const_data_ptr(), q.data_ptr<int8_t>(), scale.data_ptr<float>(), words, rows,
              columns, dtype});
  return {q, scale};
}

Tensor run_dequantize(decltype(archfit_ops_dequantize) kernel, const Tensor& q, const Tensor& scale,
                      at::IntArrayRef scale_shape, at::ScalarType out_dtype,
                      at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  check_int8(q, "q");
  check_scale(scale, "scale", scale_shape, q);
  const Dtype dtype = float_dtype(out_dtype, "dtype");
  const Gpu gpu(q.device());
  const Tensor dense = q.contiguous(format), scales = scale.contiguous();
  Tensor x = gpu.empty(q.sizes(), out_dtype, format);
  if (x.numel() == 0) return x;
  gpu.launch(kernel, {dense.const_data_ptr<int8_t>(), scales.const_data_ptr<float>(), x.data_ptr(),
                      scale.numel(), q.numel() / scale.numel(), dtype});
  return x;
}

std::tuple<Tensor, Tensor> quantize(const Tensor& x, bool per_row) {
  TORCH_CHECK_VALUE(!per_row || x.dim() > 0, "x needs a dimension to have rows");
  return run_quantize(x, per_row ? row_shape(x) : at::IntArrayRef(), /*rotate=*/false);
}

std::tuple<Tensor, Tensor> quantize_rotated(const Tensor& x) {
  check_rotatable(x, "x");
  return run_quantize(x, row_shape(x), /*rotate=*/true);
}

Tensor dequantize(const Tensor& q, const Tensor& scale, at::ScalarType out_dtype) {
  return run_dequantize(archfit_ops_dequantize, q, scale, row_shape(q), out_dtype);
}

Tensor dequantize_samples(const Tensor& q, const Tensor& scale, at::ScalarType out_dtype) {
  TORCH_CHECK_VALUE(q.dim() == 4, "q must be [N, C, H, W], not ", q.sizes());
  return run_dequantize(archfit_ops_dequantize, q, scale, {q.size(0)}, out_dtype,
                        at::MemoryFormat::ChannelsLast);
}

Tensor dequantize_rotated(const Tensor& q, const Tensor& scale, at::ScalarType out_dtype) {
  check_rotatable(q, "q");
  check_scale(scale, "scale", row_shape(q), q);
  return run_dequantize(archfit_ops_dequantize_rotated, q, scale.expand(row_shape(q)), row_shape(q),
                        out_dtype);
}

}  // namespace

std::tuple<Tensor, Tensor> quantize_rows(const Tensor& x, bool rotate) {
  return rotate ? quantize_rotated(x) : quantize(x, /*per_row=*/true);
}

std::tuple<Tensor, Tensor> quantize_samples(const Tensor& x, const char* name) {
  TORCH_CHECK_VALUE(x.dim() == 4, name, " must be [N, C, H, W], not ", x.sizes());
  TORCH_CHECK_VALUE(x.is_cuda(), name, " is on ", x.device(), "; move all operands to one device");
  return run_quantize(x, {x.size(0)}, /*rotate=*/false, at::MemoryFormat::ChannelsLast);
}

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("quantize", quantize);
  m.impl("dequantize", dequantize);
  m.impl("dequantize_samples", dequantize_samples);
  m.impl("quantize_rotated", quantize_rotated);
  m.impl("dequantize_rotated", dequantize_rotated);
}

}  // namespace archfit_ops
