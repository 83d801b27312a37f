// Declares the quantizers for the operators that quantize their own input.
#pragma once

#include <ATen/core/Tensor.h>

namespace archfit_ops {

std::tuple<at::Tensor, at::Tensor> quantize_rows(const at::Tensor& x, bool rotate);
// Quantizes an [N, C, H, W] tensor to channels-last int8, with a scale for each x[i].
std::tuple<at::Tensor, at::Tensor> quantize_samples(const at::Tensor& x, const char* name);

}  // namespace archfit_ops
