// Norms and activations that quantize their result.
#include <torch/library.h>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Norm norm_named(c10::string_view name) {
  if (name == "layer") return Norm::kLayer;
  if (name == "rms") return Norm::kRms;
  if (name == "rms_rounded") return Norm::kRmsRounded;
  TORCH_CHECK_VALUE(name == "rms_offset",
                    "kind must be layer, rms, rms_rounded or rms_offset, not ", name);
  return Norm::kRmsOffset;
}

// Rows that the kernel can read. Slices of wider rows, as `chunk` makes them, are not copied.
struct Rows {
  Tensor tensor;
  int64_t pitch = 0;

  explicit Rows(const MaybeTensor& given) {
    if (!given) return;
    const int64_t columns = given->size(-1);
    tensor = given->is_contiguous() ? *given : given->reshape({-1, columns});
    pitch = tensor.is_contiguous() ? columns : tensor.stride(0);
    if (tensor.stride(-1) == 1 && pitch % 8 == 0 && is_aligned(tensor)) return;
    tensor = tensor.clone(at::MemoryFormat::Contiguous), pitch = columns;
  }

  const void* data() const { return tensor.defined() ? tensor.const_data_ptr() : nullptr; }
};

void check_rows(const Tensor& x, const MaybeTensor& other, const char* other_name) {
  TORCH_CHECK_TYPE(x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16,
                   "x must be float16 or bfloat16, not ", x.scalar_type(),
                   "; use the separate operators");
  TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) > 0 && x.size(-1) % kFusedRowMultiple == 0 &&
                        x.size(-1) <= kMaxFusedRow,
                    "x is ", x.sizes(), ", but its rows must be multiples of 32 up to ",
                    kMaxFusedRow, "; use the separate operators");
  if (other) check_like(*other, other_name, x.sizes(), x.scalar_type(), x);
}

// `problem` says what to compute, and this adds the input and the outputs.
std::tuple<Tensor, Tensor, Tensor> run(const Gpu& gpu, FusedRowsProblem problem, const Tensor& x,
                                       const MaybeTensor& other, bool keeps, bool quantizes) {
  const Tensor y = keeps ? gpu.empty(x.sizes(), x.scalar_type()) : Tensor();
  const Tensor q = quantizes ? gpu.empty(x.sizes(), at::kChar) : Tensor();
  const Tensor scale = quantizes ? gpu.empty(row_shape(x), at::kFloat) : Tensor();
  if (x.numel() == 0) return {y, q, scale};

  const Rows rows(x), others(other);
  problem.x = rows.data(), problem.x_pitch = rows.pitch;
  problem.other = others.data(), problem.other_pitch = others.pitch;
  problem.columns = x.size(-1), problem.rows = x.numel() / problem.columns;
  TORCH_CHECK_VALUE(problem.rows <= INT32_MAX, "x has ", problem.rows,
                    " rows; split it into parts of under 2^31");
  problem.dtype = float_dtype(x.scalar_type(), "x");
  if (keeps) problem.y = y.data_ptr();
  if (quantizes) problem.q = q.data_ptr<int8_t>(), problem.scale = scale.data_ptr<float>();
  gpu.launch(fused_rows_kernels().find({problem.rows, problem.columns}, gpu.capability())->kernel,
             problem);
  return {y, q, scale};
}

std::tuple<Tensor, Tensor, Tensor> run_norm(const Tensor& x, const MaybeTensor& residual,
                                            const Tensor& weight, const MaybeTensor& bias,
                                            double eps, c10::string_view kind, bool rotate,
                                            bool keeps, bool quantizes) {
  check_rows(x, residual, "residual");
  check_like(weight, "weight", {x.size(-1)}, x.scalar_type(), x);
  if (bias) check_like(*bias, "bias", {x.size(-1)}, x.scalar_type(), x);
  FusedRowsProblem problem{};
  problem.norm = norm_named(kind), problem.eps = eps, problem.rotate = rotate;
  TORCH_CHECK_VALUE(!bias || problem.norm == Norm::kLayer, "only a layer norm takes a bias");
  const Gpu gpu(x.device());
  const Rows weights(weight), biases(bias);
  problem.weight = weights.data(), problem.bias = biases.data();
  return run(gpu, problem, x, residual, keeps, quantizes);
}

Tensor norm(const Tensor& x, const MaybeTensor& residual, const Tensor& weight,
            const MaybeTensor& bias, double eps, c10::string_view kind) {
  return std::get<0>(run_norm(x, residual, weight, bias, eps, kind, /*rotate=*/false,
                              /*keeps=*/true, /*quantizes=*/false));
}

std::tuple<Tensor, Tensor, Tensor> norm_quantize(const Tensor& x, const MaybeTensor& residual,
                                                 const Tensor& weight, const MaybeTensor& bias,
                                                 double eps, c10::string_view kind, bool rotate,
                                                 bool keep) {
  const auto [y, q, scale] =
      run_norm(x, residual, weight, bias, eps, kind, rotate, keep, /*quantizes=*/true);
  return {keep ? y : Gpu(x.device()).empty({0}, x.scalar_type()), q, scale};
}

std::tuple<Tensor, Tensor> activation_quantize(const Tensor& x, const MaybeTensor& multiplier,
                                               c10::string_view activation, bool rotate) {
  check_rows(x, multiplier, "multiplier");
  FusedRowsProblem problem{};
  problem.activation = activation_named(activation), problem.rotate = rotate;
  const auto [y, q, scale] =
      run(Gpu(x.device()), problem, x, multiplier, /*keeps=*/false, /*quantizes=*/true);
  return {q, scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("norm", norm);
  m.impl("norm_quantize", norm_quantize);
  m.impl("activation_quantize", activation_quantize);
}

}  // namespace archfit_ops
