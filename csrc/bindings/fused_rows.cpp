// The operators that fuse a norm or an activation with quantization.
#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>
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
  if (name == "rms_offset") return Norm::kRmsOffset;
  TORCH_CHECK_VALUE(name == "layer_offset",
                    "kind must be layer, rms, rms_rounded, rms_offset or layer_offset, not ", name);
  return Norm::kLayerOffset;
}

// Presents a tensor to the kernel as one row for each row of x. It copies the tensor only if two
// pitches cannot describe it, so broadcast rows and the slices that `chunk` makes are not copied.
class RowView {
 public:
  RowView(const MaybeTensor& given, const Tensor& x) {
    if (!given) return;
    tensor_ = *given;
    if (describe(x)) return;
    at::DimVector shape(x.sizes());
    shape.back() = given->size(-1);
    tensor_ = tensor_.expand(shape).clone(at::MemoryFormat::Contiguous);
    describe(x);
  }

  operator RowOperand() const { return operand_; }

 private:
  // Sets `operand_`, and returns whether the kernel can read the tensor through it as it is.
  bool describe(const Tensor& x) {
    const auto stride = [&](int64_t dimension) -> int64_t {
      const int64_t own = dimension - x.dim() + tensor_.dim();
      return own < 0 || tensor_.size(own) == 1 ? 0 : tensor_.stride(own);
    };
    int64_t pitch = 0, rows = 1;
    for (int64_t dimension = x.dim() - 2; dimension > 0; --dimension) {
      if (rows == 1) pitch = stride(dimension);
      if (x.size(dimension) > 1 && stride(dimension) != pitch * rows) return false;
      rows *= x.size(dimension);
    }
    const int64_t sample_pitch = x.dim() > 1 ? stride(0) : 0;
    TORCH_CHECK_VALUE((pitch | sample_pitch) / 8 <= UINT32_MAX,
                      "a sample spans over 2^35 values; split it");
    operand_ = {tensor_.const_data_ptr(), uint32_t(sample_pitch / 8), uint32_t(pitch / 8)};
    return tensor_.stride(-1) == 1 && (pitch | sample_pitch) % 8 == 0 && is_aligned(tensor_);
  }

  Tensor tensor_;
  RowOperand operand_{};
};

void check_width(at::IntArrayRef shape, const char* name) {
  TORCH_CHECK_VALUE(!shape.empty() && shape.back() > 0 && shape.back() % kFusedRowMultiple == 0 &&
                        shape.back() <= kMaxFusedRow,
                    name, " is ", shape, ", but its rows must be multiples of 32 up to ",
                    kMaxFusedRow, "; use the separate operators");
}

void check_rows(const Tensor& x, const MaybeTensor& other, const char* other_name) {
  check_half(x);
  check_width(x.sizes(), "x");
  if (other) check_like(*other, other_name, x.sizes(), x.scalar_type(), x);
}

void check_broadcasts(const MaybeTensor& tensor, const char* name, const Tensor& x) {
  if (!tensor) return;
  check_like(*tensor, name, tensor->sizes(), x.scalar_type(), x);
  TORCH_CHECK_VALUE(tensor->dim() > 0 && tensor->size(-1) == x.size(-1) &&
                        at::is_expandable_to(tensor->sizes(), x.sizes()),
                    name, " must have whole rows that broadcast to ", x.sizes(), ", not ",
                    tensor->sizes());
}

struct Wanted {
  bool sum, y, q;
};

struct Results {
  Tensor sum, y, q, scale;
};

// Allocates the wanted results with this shape, completes `problem` with them, and launches it.
Results run(const Gpu& gpu, FusedRowsProblem problem, at::IntArrayRef shape, at::ScalarType dtype,
            Wanted wanted) {
  const auto make = [&](bool is_wanted, at::IntArrayRef sizes, at::ScalarType type) {
    return is_wanted ? gpu.empty(sizes, type) : Tensor();
  };
  const at::IntArrayRef leading = shape.slice(0, shape.size() - 1);
  const Results results{make(wanted.sum, shape, dtype), make(wanted.y, shape, dtype),
                        make(wanted.q, shape, at::kChar), make(wanted.q, leading, at::kFloat)};
  const int64_t rows = c10::multiply_integers(leading);
  if (rows == 0) return results;

  TORCH_CHECK_VALUE(rows <= INT32_MAX, "x has ", rows, " rows; split it into parts of under 2^31");
  problem.rows = rows, problem.rows_per_sample = leading.empty() ? 1 : rows / leading[0];
  problem.columns = shape.back(), problem.dtype = float_dtype(dtype, "x");
  if (wanted.sum) problem.sum = results.sum.data_ptr();
  if (wanted.y) problem.y = results.y.data_ptr();
  if (wanted.q)
    problem.q = results.q.data_ptr<int8_t>(), problem.scale = results.scale.data_ptr<float>();
  gpu.launch(fused_rows_kernels().find({rows, problem.columns}, gpu.capability())->kernel, problem);
  return results;
}

Results run_norm(const Tensor& x, const MaybeTensor& other, const MaybeTensor& gate,
                 const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                 c10::string_view kind, bool rotate, Wanted wanted) {
  const Norm norm = norm_named(kind);
  TORCH_CHECK_VALUE(!bias || norm == Norm::kLayer || norm == Norm::kLayerOffset,
                    "only a layer norm takes a bias");
  const Gpu gpu(x.device());
  const RowView rows(x, x), others(other, x), gates(gate, x), weights(weight, x), biases(bias, x);
  FusedRowsProblem problem{rows, others, gates, weights, biases};
  problem.norm = norm, problem.eps = eps, problem.rotate = rotate;
  return run(gpu, problem, x.sizes(), x.scalar_type(), wanted);
}

void check_norm(const Tensor& x, const MaybeTensor& residual, const Tensor& weight,
                const MaybeTensor& bias) {
  check_rows(x, residual, "residual");
  check_like(weight, "weight", {x.size(-1)}, x.scalar_type(), x);
  if (bias) check_like(*bias, "bias", {x.size(-1)}, x.scalar_type(), x);
}

Tensor or_empty(const Tensor& result, const Tensor& x) {
  return result.defined() ? result : Gpu(x.device()).empty({0}, x.scalar_type());
}

Tensor norm(const Tensor& x, const MaybeTensor& residual, const Tensor& weight,
            const MaybeTensor& bias, double eps, c10::string_view kind) {
  check_norm(x, residual, weight, bias);
  return run_norm(x, residual, {}, weight, bias, eps, kind, /*rotate=*/false, {false, true, false})
      .y;
}

std::tuple<Tensor, Tensor, Tensor> norm_quantize(const Tensor& x, const MaybeTensor& residual,
                                                 const Tensor& weight, const MaybeTensor& bias,
                                                 double eps, c10::string_view kind, bool rotate,
                                                 bool keep) {
  check_norm(x, residual, weight, bias);
  const Results results =
      run_norm(x, residual, {}, weight, bias, eps, kind, rotate, {false, keep, true});
  return {or_empty(results.y, x), results.q, results.scale};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> add_norm_quantize(
    const Tensor& x, const MaybeTensor& branch, const MaybeTensor& gate, const MaybeTensor& weight,
    const MaybeTensor& bias, double eps, c10::string_view kind, bool rotate, bool keep_sum,
    bool keep) {
  check_rows(x, {}, "");
  check_broadcasts(branch, "branch", x), check_broadcasts(gate, "gate", x);
  check_broadcasts(weight, "weight", x), check_broadcasts(bias, "bias", x);
  TORCH_CHECK_VALUE(branch || !gate, "a gate needs a branch to multiply");
  const Results results =
      run_norm(x, branch, gate, weight, bias, eps, kind, rotate, {keep_sum, keep, true});
  return {or_empty(results.sum, x), or_empty(results.y, x), results.q, results.scale};
}

std::tuple<Tensor, Tensor> activation_quantize(const Tensor& x, const MaybeTensor& multiplier,
                                               c10::string_view activation, bool rotate,
                                               const MaybeTensor& leading) {
  check_rows(x, multiplier, "multiplier");
  at::DimVector shape(x.sizes());
  if (leading) {
    check_width(leading->sizes(), "leading");
    shape.back() = leading->size(-1);
    check_like(*leading, "leading", shape, x.scalar_type(), x);
    shape.back() += x.size(-1);
    check_width(shape, "the result");
  }
  const Gpu gpu(x.device());
  const RowView rows(x, x), multipliers(multiplier, x), leading_rows(leading, x);
  FusedRowsProblem problem{rows, multipliers};
  problem.leading = leading_rows, problem.leading_columns = shape.back() - x.size(-1);
  problem.activation = activation_named(activation), problem.rotate = rotate;
  const Results results = run(gpu, problem, shape, x.scalar_type(), {false, false, true});
  return {results.q, results.scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("norm", norm);
  m.impl("norm_quantize", norm_quantize);
  m.impl("add_norm_quantize", add_norm_quantize);
  m.impl("activation_quantize", activation_quantize);
}

}  // namespace archfit_ops
