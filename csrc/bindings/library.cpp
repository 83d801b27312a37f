// The operators' schemas. Each binding file registers its CUDA kernels; Python registers the CPU's.
#include <torch/library.h>

TORCH_LIBRARY(archfit_ops, m) {
  const auto define = [&](const std::string& name, const char* signature) {
    m.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
    // Integer results have no gradient; the layers supply their own.
    m.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  };
  define("quantize", "(Tensor x, bool per_row) -> (Tensor, Tensor)");
  define("quantize_plain", "(Tensor x, bool per_row) -> (Tensor, Tensor)");
  define("dequantize", "(Tensor q, Tensor scale, ScalarType dtype) -> Tensor");
  define("dequantize_samples", "(Tensor q, Tensor scale, ScalarType dtype) -> Tensor");
  define("quantize_rotated", "(Tensor x) -> (Tensor, Tensor)");
  define("dequantize_rotated", "(Tensor q, Tensor scale, ScalarType dtype) -> Tensor");
  define("linear",
         "(Tensor q, Tensor scale, Tensor w_q, Tensor w_scale, Tensor? bias, ScalarType out_dtype)"
         " -> Tensor");
  define("quantize_linear",
         "(Tensor x, Tensor w_q, Tensor w_scale, Tensor? bias, bool rotate) -> Tensor");
  define("sibling_linears",
         "(Tensor q, Tensor scale, Tensor[] w_qs, Tensor[] w_scales, Tensor?[] biases,"
         " ScalarType out_dtype) -> Tensor[]");
  define("finished_linear",
         "(Tensor q, Tensor scale, Tensor w_q, Tensor w_scale, Tensor? bias, ScalarType out_dtype,"
         " str activation, Tensor? residual) -> Tensor");
  define("quantize_columns", "(Tensor x, Tensor? row_scale) -> (Tensor, Tensor)");
  define(
      "norm",
      "(Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps, str kind) -> Tensor");
  define("norm_quantize",
         "(Tensor x, Tensor? residual, Tensor weight, Tensor? bias, float eps, str kind,"
         " bool rotate, bool keep) -> (Tensor, Tensor, Tensor)");
  define("add_norm_quantize",
         "(Tensor x, Tensor? branch, Tensor? gate, Tensor? weight, Tensor? bias, float eps,"
         " str kind, bool rotate, bool keep_sum, bool keep) -> (Tensor, Tensor, Tensor, Tensor)");
  define("activation_quantize",
         "(Tensor x, Tensor? multiplier, str activation, bool rotate, Tensor? leading=None)"
         " -> (Tensor, Tensor)");
  define("group_norm_quantize",
         "(Tensor x, Tensor? shift, Tensor? weight, Tensor? bias, int groups, float eps,"
         " str activation) -> (Tensor, Tensor)");
  define("grouped_linear",
         "(Tensor q, Tensor scale, Tensor w_q, Tensor w_scale, Tensor? bias, Tensor boundaries,"
         " ScalarType out_dtype) -> Tensor");
  define("sort_choices", "(Tensor choices, int experts) -> (Tensor, Tensor, Tensor)");
  define("mix_rows", "(Tensor rows, Tensor positions, Tensor weights) -> Tensor");
  define("conv2d",
         "(Tensor q, Tensor scale, Tensor w_q, Tensor w_scale, Tensor? bias, int[2] stride,"
         " int[2] padding, int[2] dilation, ScalarType out_dtype) -> Tensor");
  define("quantize_conv2d",
         "(Tensor x, Tensor? scale, Tensor weight, Tensor? w_scale, Tensor? bias, int[2] stride,"
         " int[2] padding, int[2] dilation, ScalarType out_dtype) -> (Tensor, Tensor, Tensor)");
  define("static_conv2d",
         "(Tensor q, Tensor scale, Tensor w_q, Tensor w_scale, Tensor? bias, int[2] stride,"
         " int[2] padding, int[2] dilation, Tensor[] norm, float eps, Tensor? residual,"
         " Tensor? residual_scale, str activation, Tensor out_scale) -> Tensor");
  define("finish_image",
         "(Tensor x, Tensor? bias, Tensor[] norm, float eps, Tensor? residual,"
         " Tensor? residual_scale, str activation, Tensor? out_scale, bool keep)"
         " -> (Tensor, Tensor)");
  define("max_pool",
         "(Tensor x, int[2] size, int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode)"
         " -> Tensor");
  define("batch_norm",
         "(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean,"
         " Tensor(b!)? running_var, float momentum, float eps, bool relu, bool quantize)"
         " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define("batch_norm_gradients",
         "(Tensor grad, Tensor normalized, Tensor saved, Tensor? mask, ScalarType parameter_dtype,"
         " bool input_wanted) -> (Tensor, Tensor, Tensor)");
  define("relu", "(Tensor x) -> (Tensor, Tensor)");
  define("relu_in_place", "(Tensor(a!) x) -> Tensor");
  define("relu_backward", "(Tensor grad, Tensor mask) -> Tensor");
}
