// The kernel families that use CUTLASS's 2.x API, and a kernel's tile configuration.
// nvcc 13.0 generates different code for these kernels if their namespace contains "cutlass".
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/arch/arch.h>
#include <cutlass/arch/mma.h>
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/gemm.h>
#include <cutlass/numeric_types.h>

namespace archfit_ops::gemm2x {

struct Dp4a {
  using Arch = cutlass::arch::Sm61;
  using OperatorClass = cutlass::arch::OpClassSimt;
  using Instruction = cutlass::gemm::GemmShape<1, 1, 4>;
  using Operator = cutlass::arch::OpMultiplyAdd;
  static constexpr int kLoadWidth = 4, kStoreWidth = 1;
};

struct Sm75 {
  using Arch = cutlass::arch::Sm75;
  using OperatorClass = cutlass::arch::OpClassTensorOp;
  using Instruction = cutlass::gemm::GemmShape<8, 8, 16>;
  using Operator = cutlass::arch::OpMultiplyAddSaturate;
  static constexpr int kLoadWidth = 16, kStoreWidth = 8;
};

struct Sm80 : Sm75 {
  using Arch = cutlass::arch::Sm80;
  using Instruction = cutlass::gemm::GemmShape<16, 8, 32>;
};

template <class Target_, class Family, int kM, int kN, int kK, int kWarpM, int kWarpN, int kStages_>
struct Tiling : Family {
  // Without this check, CUTLASS would silently compile a kernel that returns garbage.
  static_assert(Target_::compute_capability >= Family::Arch::kMinComputeCapability,
                "this kernel family needs a newer GPU than the target");

  using Target = Target_;
  using Block = cutlass::gemm::GemmShape<kM, kN, kK>;
  using Warp = cutlass::gemm::GemmShape<kWarpM, kWarpN, kK>;
  static constexpr int kStages = kStages_;
  // This only selects the layout of CUTLASS's epilogue; OutputVisitor does the arithmetic.
  using OutputLayout =
      cutlass::epilogue::thread::LinearCombination<cutlass::half_t, Family::kStoreWidth, int32_t,
                                                   float>;
};

}  // namespace archfit_ops::gemm2x
