// Helpers shared by the bindings of the matmul and the convolution.
#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include <optional>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {

// A sum of more than this many products of -128 and -128 overflows int32.
constexpr int64_t kMaxDepth = INT32_MAX / (128 * 128);

inline void check_operands(const at::Tensor& q, const at::Tensor& w_q) {
  check_int8(q, "q");
  check_int8(w_q, "w_q");
  check_device(w_q, "w_q", q);
}

inline void check_depth(int64_t depth) {
  TORCH_CHECK_VALUE(depth <= kMaxDepth, "a sum of ", depth, " products can overflow int32; ",
                    "split it into parts of at most ", kMaxDepth, " and add the results");
}

inline int64_t aligned_length(int64_t length) {
  return std::max<int64_t>((length + kOperandAlignment - 1) / kOperandAlignment, 1) *
         kOperandAlignment;
}

// Returns the tensor dense, with its rows aligned and zero-padded. It copies only if it must.
inline at::Tensor as_operand(const at::Tensor& tensor) {
  if (const int64_t padding = aligned_length(tensor.size(-1)) - tensor.size(-1)) {
    return at::constant_pad_nd(tensor, {0, padding}).contiguous();
  }
  return is_aligned(tensor) ? tensor.contiguous() : tensor.clone(at::MemoryFormat::Contiguous);
}

// Checks and holds the scales and bias of a GEMM whose output has `columns` columns.
class Scaling {
 public:
  Scaling(const at::Tensor& scale, const at::Tensor& w_scale, const std::optional<at::Tensor>& bias,
          at::ScalarType out_dtype, int64_t columns)
      : dtype_(float_dtype(out_dtype, "out_dtype")) {
    const int64_t as_stored[] = {columns, 1};  // a frozen layer stores its scales in this shape
    check_scale(w_scale, "w_scale", {as_stored, w_scale.dim() == 2 ? 2u : 1u}, scale);
    if (bias) {
      check_device(*bias, "bias", scale);
      bias_dtype_ = float_dtype(bias->scalar_type(), "bias");
      TORCH_CHECK_VALUE(bias->dim() == 1 && bias->size(0) == columns, "bias must have shape [",
                        columns, "], not ", bias->sizes());
      bias_ = bias->contiguous();
    }
    scale_ = scale.contiguous(), w_scale_ = w_scale.contiguous();
  }

  // Describes an output whose first row uses row scale number `first`.
  Output describe_output(void* data, int64_t first, int64_t rows_per_scale) const {
    const bool single = scale_.numel() == 1;
    return {data,
            scale_.const_data_ptr<float>() + (single ? 0 : first),
            w_scale_.const_data_ptr<float>(),
            bias_.defined() ? bias_.const_data_ptr() : nullptr,
            single ? INT32_MAX : static_cast<int32_t>(rows_per_scale),
            w_scale_.dim() > 0,
            dtype_,
            bias_dtype_,
            {}};
  }

 private:
  at::Tensor scale_, w_scale_, bias_;
  Dtype dtype_, bias_dtype_ = Dtype::kFloat32;
};

inline void multiply(const Gpu& gpu, const int8_t* a, const int8_t* w,
                     const LinearDispatch::Shape& shape, const Output& output,
                     const LinearDispatch& kernels, bool follows_sibling = false) {
  const auto [m, n, k] = shape;
  TORCH_CHECK_VALUE(m <= kMaxExtent && n <= kMaxExtent, "the output is ", m, " by ", n,
                    "; split it into parts of at most 2^30 rows and columns");
  gpu.launch(kernels.find(shape, gpu.capability())->kernel,
             {a, w, output, int32_t(m), int32_t(n), int32_t(k), follows_sibling});
}

// Launches a matmul. Both operands come from as_operand, and `w` has a row for each output column.
inline void multiply(const Gpu& gpu, const at::Tensor& a, const at::Tensor& w, const Output& output,
                     const LinearDispatch& kernels = linear_kernels(),
                     bool follows_sibling = false) {
  const int64_t k = w.size(-1);
  multiply(gpu, a.const_data_ptr<int8_t>(), w.const_data_ptr<int8_t>(),
           {a.numel() / k, w.size(0), k}, output, kernels, follows_sibling);
}

}  // namespace archfit_ops
