// Operand iterators and launchers for plain and grouped matmuls on the CUTLASS 2.x families.
#pragma once

#include "kernels/gemm2x/families.cuh"

#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

#include "kernels/gemm2x/kernel.cuh"

namespace archfit_ops::gemm2x {

template <class Tiling>
struct MatrixOperands {
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Default = typename cutlass::gemm::kernel::DefaultGemm<
      int8_t, RowMajor, Tiling::kLoadWidth, int8_t, ColumnMajor, Tiling::kLoadWidth,
      cutlass::half_t, RowMajor, int32_t, typename Tiling::OperatorClass, typename Tiling::Arch,
      typename Tiling::Block, typename Tiling::Warp, typename Tiling::Instruction,
      typename Tiling::OutputLayout, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>,
      Tiling::kStages, /*SplitKSerial=*/false, typename Tiling::Operator>::GemmKernel;
  using Left = typename Default::Mma::IteratorA;
  using Right = typename Default::Mma::IteratorB;

  typename Left::Params a_layout;
  typename Right::Params w_layout;
  int8_t *a, *w;
  int m, n, k, steps;

  explicit MatrixOperands(const LinearProblem& problem, int groups = 1)
      : a_layout(RowMajor(problem.k)),
        w_layout(ColumnMajor(problem.k)),
        a(const_cast<int8_t*>(problem.a)),
        w(const_cast<int8_t*>(problem.w)),
        m(problem.m),
        n(groups * problem.n),
        k(problem.k),
        steps(divide_up(problem.k, Tiling::Block::kK)) {}

  __device__ Left left(int row) const { return Left(a_layout, a, {m, k}, threadIdx.x, {row, 0}); }
  __device__ Right right(int column) const {
    return Right(w_layout, w, {k, n}, threadIdx.x, {0, column});
  }
};

template <class Tiling>
int launch(const LinearProblem& problem, int band_rows, cudaStream_t stream) {
  return launch_tiles<Tiling>(MatrixOperands<Tiling>(problem), problem.output, problem.m, problem.n,
                              band_rows, stream);
}

template <class Tiling>
int launch(const GroupedProblem& grouped, int band_rows, cudaStream_t stream) {
  const LinearProblem& problem = grouped.product;
  return launch_tiles<Tiling>(MatrixOperands<Tiling>(problem, grouped.groups), problem.output,
                              problem.m, problem.n, band_rows, stream,
                              GroupedRows{grouped.boundaries, grouped.groups});
}

}  // namespace archfit_ops::gemm2x
