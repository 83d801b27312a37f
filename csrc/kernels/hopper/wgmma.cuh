// Issues the WGMMAs of one pipeline stage, using CuTe's MMA atoms.
#pragma once

#include <cute/arch/mma_sm90.hpp>

#include <utility>

#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

// Returns the WGMMA shared-memory descriptor of a K-major tile whose rows are one swizzle span
// wide. Its addresses are in units of 16 bytes.
template <int kRowBytes>
__device__ uint64_t describe_tile(const void* tile) {
  using cute::SM90::GMMA::LayoutType;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(tile) >> 4 & 0x3fff;
  descriptor.bitfield.leading_byte_offset_ = 1;
  descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes >> 4;
  descriptor.bitfield.layout_type_ = uint8_t(kRowBytes == 128 ? LayoutType::B128 : LayoutType::B64);
  return descriptor.desc_;
}

template <int kN, int kAccumulators, size_t... kIndex>
__device__ __forceinline__ void wgmma(uint64_t a, uint64_t b, uint32_t (&acc)[kAccumulators],
                                      std::index_sequence<kIndex...>) {
  using Shape = cute::Shape<cute::Int<kMmaRows>, cute::Int<kN>, cute::Int<kMmaDepth>>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<int8_t, int8_t, int32_t, Shape>());
  Atom::fma(a, b, acc[kIndex]...);
}

// Stops the compiler from moving uses of the accumulators across an asynchronous WGMMA.
template <int kRows, int kColumns>
__device__ __forceinline__ void fence_accumulators(uint32_t (&acc)[kRows][kColumns]) {
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    cute::warpgroup_fence_operand(acc[i / kColumns][i % kColumns]);
  }
}

// Issues the WGMMAs for the tile's first kN columns, and returns without waiting for them.
template <class Tiling, int kN>
__device__ __forceinline__ void issue_mmas(const typename Tiling::Stage& stage, int first_row,
                                           typename Tiling::Accumulators& acc) {
  const uint64_t a = describe_tile<Tiling::kK>(stage.a + first_row * Tiling::kK);
  const uint64_t b = describe_tile<Tiling::kK>(stage.b);
  cute::warpgroup_arrive();
#pragma unroll
  for (int depth = 0; depth < Tiling::kK; depth += kMmaDepth) {
#pragma unroll
    for (int i = 0; i < Tiling::kMmasPerWarpgroup; ++i) {
      wgmma<kN>(a + (i * kMmaRows * Tiling::kK + depth) / 16, b + depth / 16, acc[i],
                std::make_index_sequence<kN / 2>{});
    }
  }
  cute::warpgroup_commit_batch();
}

}  // namespace archfit_ops::hopper
