// Chooses a convolution's kernels, and lays out its operands for them.
#pragma once

#include "bindings/images.h"
#include "bindings/gemm.h"

namespace archfit_ops {

class Convolution {
 public:
  Convolution(const at::Tensor& q, const at::Tensor& w_q, at::IntArrayRef stride,
              at::IntArrayRef padding, at::IntArrayRef dilation)
      : q_(q), w_q_(w_q) {
    check_operands(q, w_q);
    TORCH_CHECK_VALUE(q.dim() == 4 && w_q.dim() == 4 && q.size(1) == w_q.size(1) && q.size(1) > 0,
                      "q must be [N, C, H, W] and w_q [K, C, R, S], not ", q.sizes(), " and ",
                      w_q.sizes());
    check_pairs({stride, padding, dilation});
    check_depth(w_q.size(1) * w_q.size(2) * w_q.size(3));
    height_ = window_of(q.size(2), w_q.size(2), stride[0], padding[0], dilation[0]);
    width_ = window_of(q.size(3), w_q.size(3), stride[1], padding[1], dilation[1]);
  }

  std::array<int64_t, 4> shape() const {
    return {q_.size(0), w_q_.size(0), height_.output, width_.output};
  }

  // Runs the convolution. `finish` is used only if the output is int8.
  at::Tensor run(const Scaling& scaling, at::ScalarType out_dtype, const Finish& finish) const {
    const Gpu gpu(q_.device());
    at::Tensor y = gpu.empty(shape(), out_dtype, kChannelsLast);
    if (y.numel() == 0) return y;

    // Only Hopper has separate kernels for int8 outputs. Elsewhere the usual kernels write them.
    const bool is_int8 = out_dtype == at::kChar;
    const bool has_int8_kernels = is_int8 && static_conv_kernels().serves(gpu.capability());
    const ConvDispatch& implicit = has_int8_kernels ? static_conv_kernels() : conv_kernels();
    const LinearDispatch& plain = has_int8_kernels ? static_linear_kernels() : linear_kernels();
    const Route route = choose_route(implicit.serves(gpu.capability()));

    const int64_t batch = q_.size(0), channels = q_.size(1), filters = w_q_.size(0);
    const int64_t pixels = int64_t{height_.output} * width_.output;
    // A row of the left operand holds the channels of this many taps.
    const Window down = route == Route::kUnfold ? height_ : one_tap(height_.input);
    const Window across = unfolds(route) ? width_ : one_tap(width_.input);
    const int64_t depth = channels * down.filter * across.filter, pitch = aligned_length(depth);
    const at::Tensor x = with_padded_rows(q_, channels, unfolds(route) ? channels : pitch);
    const at::Tensor w = with_padded_rows(w_q_, depth, pitch);

    // Offsets inside one launch are 32-bit, so a large batch is split over several launches.
    const int64_t rows = int64_t{down.output} * across.output, x_pitch = x.numel() / batch;
    const int64_t per_sample = std::max({x_pitch, rows * pitch, pixels});
    TORCH_CHECK_VALUE(std::max(per_sample, w.numel()) <= 2 * kMaxExtent - 1 && pixels <= kMaxExtent,
                      "one sample or the filters need over 2^31 elements; split the image or them");
    const int64_t samples_at_once = std::max<int64_t>(kMaxExtent / per_sample, 1);

    for (int64_t first = 0; first < batch; first += samples_at_once) {
      const int32_t count = std::min(samples_at_once, batch - first);
      const int64_t done = first * pixels * filters;
      Output output = scaling.describe_output(
          static_cast<char*>(y.data_ptr()) + done * y.element_size(), first, pixels);
      if (is_int8) output.dtype = Dtype::kInt8, output.finish = finish;
      if (finish.residual)
        output.finish.residual = static_cast<const int8_t*>(finish.residual) + done;

      const int8_t *left = x.const_data_ptr<int8_t>() + first * x_pitch,
                   *right = w.const_data_ptr<int8_t>();
      at::Tensor patches;
      if (unfolds(route)) {
        patches = gpu.empty({count * rows, pitch}, at::kChar);
        gpu.launch(archfit_ops_unfold, {left, patches.data_ptr<int8_t>(), count, int32_t(channels),
                                        int32_t(pitch), down, across});
        left = patches.const_data_ptr<int8_t>();
      }
      if (route == Route::kMatmul || route == Route::kUnfold) {
        multiply(gpu, left, right, {count * pixels, filters, pitch}, output, plain);
        continue;
      }
      const Window width = unfolds(route) ? one_tap(width_.output) : width_;
      const int64_t taps = height_.filter * width.filter;
      gpu.launch(implicit.find({batch * pixels, pitch, filters, taps}, gpu.capability())->kernel,
                 {left, right, output, count, int32_t(pitch), int32_t(filters), height_, width});
    }
    return y;
  }

 private:
  // kUnfold runs im2col and then a matmul. kUnfoldWidth runs im2col along the width only, and
  // leaves the height to an implicit GEMM.
  enum class Route { kMatmul, kImplicit, kUnfoldWidth, kUnfold };

  static bool unfolds(Route route) {
    return route == Route::kUnfoldWidth || route == Route::kUnfold;
  }
  static Window one_tap(int32_t size) { return {size, size, 1, 1, 0, 1}; }
  static bool is_pointwise(const Window& w) {
    return w.filter == 1 && w.stride == 1 && w.padding == 0;
  }

  // These are the limits of TMA's im2col descriptors and of CUTLASS's filter masks.
  static bool suits_implicit_gemm(const Window& w) {
    return w.filter <= 32 && w.stride <= 8 && w.padding <= 127 &&
           w.dilation * (w.filter - 1) <= 127;
  }

  Route choose_route(bool has_implicit_gemm) const {
    // With fewer channels, most of each step of an implicit GEMM would multiply padding.
    constexpr int64_t kMinChannels = 32;
    const int64_t channels = q_.size(1);
    if (is_pointwise(height_) && is_pointwise(width_)) return Route::kMatmul;
    if (!has_implicit_gemm || !suits_implicit_gemm(height_)) return Route::kUnfold;
    if (channels >= kMinChannels) {
      return suits_implicit_gemm(width_) ? Route::kImplicit : Route::kUnfold;
    }
    // If windows do not overlap vertically, unfolding the height too takes no more memory.
    const bool overlaps = height_.filter > height_.stride;
    const bool fills_a_step = aligned_length(channels * width_.filter) >= kMinChannels;
    return overlaps && fills_a_step ? Route::kUnfoldWidth : Route::kUnfold;
  }

  // Returns the tensor channels-last and aligned, with each run of `length` values zero-padded to
  // `pitch`.
  static at::Tensor with_padded_rows(const at::Tensor& tensor, int64_t length, int64_t pitch) {
    if (length == pitch) return as_image(tensor);
    return as_operand(tensor.permute({0, 2, 3, 1}).reshape({-1, length}));
  }

  const at::Tensor &q_, &w_q_;
  Window height_, width_;
};

}  // namespace archfit_ops
