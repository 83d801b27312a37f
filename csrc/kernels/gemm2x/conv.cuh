// Operand iterators and the launcher for implicit-GEMM convolution on the Sm75 and Sm80 families.
#pragma once

#include "kernels/gemm2x/families.cuh"

#include <cutlass/conv/kernel/default_conv2d_fprop.h>

#include "kernels/gemm2x/kernel.cuh"

namespace archfit_ops::gemm2x {

inline cutlass::conv::Conv2dProblemSize problem_size(const ConvProblem& problem) {
  const Window &h = problem.height, &w = problem.width;
  return {problem.batch,   h.input,    w.input,    problem.channels,
          problem.filters, h.filter,   w.filter,   h.output,
          w.output,        h.padding,  w.padding,  h.stride,
          w.stride,        h.dilation, w.dilation, cutlass::conv::Mode::kCrossCorrelation};
}

template <class Tiling>
struct PatchOperands {
  using Nhwc = cutlass::layout::TensorNHWC;
  static constexpr auto kAlgorithm = cutlass::conv::IteratorAlgorithm::kOptimized;
  using Default = typename cutlass::conv::kernel::DefaultConv2dFprop<
      int8_t, Nhwc, int8_t, Nhwc, cutlass::half_t, Nhwc, int32_t, typename Tiling::OperatorClass,
      typename Tiling::Arch, typename Tiling::Block, typename Tiling::Warp,
      typename Tiling::Instruction, typename Tiling::OutputLayout,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, Tiling::kStages,
      typename Tiling::Operator, kAlgorithm>::Kernel;
  using Left = typename Default::Mma::IteratorA;
  using Right = typename Default::Mma::IteratorB;

  cutlass::conv::Conv2dProblemSize size;
  typename Left::Params x_layout;
  typename Right::Params w_layout;
  const int8_t *x, *w;
  int steps;

  explicit PatchOperands(const ConvProblem& problem)
      : size(problem_size(problem)),
        x_layout(Left::getParams(size, Nhwc::packed(size.activation_extent()))),
        w_layout(size, Nhwc::packed(size.filter_extent())),
        x(problem.x),
        w(problem.w),
        steps(size.R * size.S * divide_up(size.C, Tiling::Block::kK)) {}

  __device__ Left left(int row) const { return Left(x_layout, size, x, threadIdx.x, {row, 0}); }
  __device__ Right right(int column) const {
    return Right(w_layout, size, w, threadIdx.x, {0, column});
  }
};

template <class Tiling>
int launch(const ConvProblem& problem, int band_rows, cudaStream_t stream) {
  const int pixels = problem.batch * problem.height.output * problem.width.output;
  return launch_tiles<Tiling>(PatchOperands<Tiling>(problem), problem.output, pixels,
                              problem.filters, band_rows, stream);
}

}  // namespace archfit_ops::gemm2x
