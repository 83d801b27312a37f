// A convolution takes one of three routes: a plain matmul, an implicit GEMM, or unfolding.
#include <torch/library.h>

#include "bindings/product.h"

namespace archfit_ops {
namespace {

using at::IntArrayRef;
using at::Tensor;

// Below this, most of each step of an implicit GEMM would multiply padding.
constexpr int64_t kLeastImplicitChannels = 32;

Window window_of(int64_t input, int64_t filter, int64_t stride, int64_t padding, int64_t dilation) {
  TORCH_CHECK_VALUE(stride > 0 && dilation > 0 && padding >= 0,
                    "stride and dilation must be positive, and padding not negative");
  TORCH_CHECK_VALUE(std::max({input, stride, padding, dilation}) < kMaxExtent / 2,
                    "sizes, stride, padding and dilation must be below 2^29");
  const int64_t span = dilation * (filter - 1) + 1;
  TORCH_CHECK_VALUE(input > 0 && filter > 0 && span <= input + 2 * padding, "a filter spanning ",
                    span, " does not fit an input of ", input, " with padding ", padding);
  return {int32_t(input),   int32_t((input + 2 * padding - span) / stride + 1),
          int32_t(filter),  int32_t(stride),
          int32_t(padding), int32_t(dilation)};
}

bool is_pointwise(const Window& w) { return w.filter == 1 && w.stride == 1 && w.padding == 0; }

// The ranges of TMA's im2col descriptors and of CUTLASS's filter masks.
bool suits_implicit_gemm(const Window& w) {
  return w.filter <= 32 && w.stride <= 8 && w.padding <= 127 && w.dilation * (w.filter - 1) <= 127;
}

Tensor conv2d(const Tensor& q, const Tensor& scale, const Tensor& w_q, const Tensor& w_scale,
              const std::optional<Tensor>& bias, IntArrayRef stride, IntArrayRef padding,
              IntArrayRef dilation, at::ScalarType out_dtype) {
  check_operands(q, w_q);
  TORCH_CHECK_VALUE(q.dim() == 4 && w_q.dim() == 4 && q.size(1) == w_q.size(1) && q.size(1) > 0,
                    "q must be [N, C, H, W] and w_q [K, C, R, S], not ", q.sizes(), " and ",
                    w_q.sizes());
  TORCH_CHECK_VALUE(stride.size() == 2 && padding.size() == 2 && dilation.size() == 2,
                    "stride, padding and dilation must each be one integer or two");
  const int64_t batch = q.size(0), channels = q.size(1), filters = w_q.size(0);
  const int64_t taps = w_q.size(2) * w_q.size(3);
  check_depth(channels * taps);
  const Window height = window_of(q.size(2), w_q.size(2), stride[0], padding[0], dilation[0]);
  const Window width = window_of(q.size(3), w_q.size(3), stride[1], padding[1], dilation[1]);
  check_scale(scale, "scale", {scale.numel() == 1 ? 1 : batch}, q);
  const Gpu gpu(q.device());
  const Scaling scaling(scale, w_scale, bias, out_dtype, filters);
  Tensor y = gpu.empty({batch, filters, height.output, width.output}, out_dtype,
                       at::MemoryFormat::ChannelsLast);
  if (y.numel() == 0) return y;

  const int64_t pixels = int64_t{height.output} * width.output;
  const bool pointwise = is_pointwise(height) && is_pointwise(width);
  const bool implicit = !pointwise && channels >= kLeastImplicitChannels &&
                        suits_implicit_gemm(height) && suits_implicit_gemm(width);
  const auto* kernel =
      implicit ? conv_kernels().find({batch * pixels, channels, filters, taps}, gpu.capability())
               : nullptr;
  const bool unfolds = !pointwise && kernel == nullptr;

  const Tensor image = q.permute({0, 2, 3, 1}), weights = w_q.permute({0, 2, 3, 1});
  const Tensor x = unfolds ? image.contiguous() : as_operand(image);
  const Tensor w = as_operand(kernel ? weights : weights.reshape({filters, channels * taps}));
  // Offsets inside one launch are 32-bit, so a large batch goes in parts.
  const int64_t per_sample = std::max(x.numel() / batch, pixels * (unfolds ? w.size(1) : 1));
  TORCH_CHECK_VALUE(std::max(per_sample, w.numel()) <= 2 * kMaxExtent - 1 && pixels <= kMaxExtent,
                    "one sample or the filters need over 2^31 elements; split the image or them");
  const int64_t samples_at_once = std::max<int64_t>(kMaxExtent / per_sample, 1);

  for (int64_t first = 0; first < batch; first += samples_at_once) {
    const int32_t count = std::min(samples_at_once, batch - first);
    const Tensor part = count == batch ? x : x.narrow(0, first, count);
    char* data = static_cast<char*>(y.data_ptr()) + first * pixels * filters * y.element_size();
    const Output output = scaling.into(data, first, pixels);
    if (kernel) {
      gpu.launch(kernel->kernel, {part.const_data_ptr<int8_t>(), w.const_data_ptr<int8_t>(), output,
                                  count, int32_t(x.size(3)), int32_t(filters), height, width});
    } else if (unfolds) {
      const Tensor patches = gpu.empty({count * pixels, w.size(1)}, at::kChar);
      gpu.launch(archfit_ops_unfold, {part.const_data_ptr<int8_t>(), patches.data_ptr<int8_t>(),
                                      count, int32_t(channels), int32_t(w.size(1)), height, width});
      multiply(gpu, patches, w, output);
    } else {
      multiply(gpu, part, w, output);
    }
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) { m.impl("conv2d", conv2d); }

}  // namespace archfit_ops
