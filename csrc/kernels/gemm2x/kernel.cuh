// The kernel that runs a CUTLASS 2.x main loop (GEMM or implicit GEMM), then the scaling epilogue.
#pragma once

#include "kernels/gemm2x/families.cuh"

#include <cutlass/epilogue/threadblock/epilogue_base.h>
#include <cutlass/epilogue/threadblock/epilogue_with_visitor.h>

#include "kernels/gemm2x/epilogue.cuh"
#include "kernels/row_tiles.cuh"

namespace archfit_ops::gemm2x {

template <class Operands>
struct KernelTraits {
  using Mma = typename Operands::Default::Mma;
  using DefaultEpilogue = typename Operands::Default::Epilogue;
  using Visitor = OutputVisitor<typename DefaultEpilogue::OutputTileIterator>;
  using Epilogue = typename cutlass::epilogue::threadblock::EpilogueWithVisitorFromExistingEpilogue<
      Visitor, DefaultEpilogue, /*IterationsUnroll=*/false>::Epilogue;
  static constexpr int kThreads = 32 * Mma::WarpCount::kCount;

  union Shared {
    typename Mma::SharedStorage main_loop;
    typename Epilogue::SharedStorage epilogue;
    GroupIndex groups;
  };
};

template <class Operands, class Rows>
__global__ void __launch_bounds__(KernelTraits<Operands>::kThreads)
    kernel(const __grid_constant__ Operands operands, const __grid_constant__ Output output, int m,
           int n, TileOrder order, Rows rows) {
  using Mma = typename KernelTraits<Operands>::Mma;
  extern __shared__ __align__(128) uint8_t gemm2x_memory[];
  auto& shared = *reinterpret_cast<typename KernelTraits<Operands>::Shared*>(gemm2x_memory);
  const int warp = cutlass::canonical_warp_idx_sync(), lane = threadIdx.x % 32;
  order = rows.prepare(order, m, Mma::Shape::kM, shared.groups);
  if (Rows::kIsGrouped && blockIdx.x >= order.count()) return;
  const int2 tile = order[blockIdx.x];
  const RowTile row_tile = rows.tile(tile.x, m, Mma::Shape::kM, shared.groups);
  const int2 origin{row_tile.first, tile.y * Mma::Shape::kN};
  if (Rows::kIsGrouped) __syncthreads();  // the main loop overwrites shared.groups

  typename Mma::FragmentC acc;
  acc.clear();
  Mma mma(shared.main_loop, threadIdx.x, warp, lane);
  mma(operands.steps, acc, operands.left(origin.x), operands.right(row_tile.group * n + origin.y),
      acc);

  typename KernelTraits<Operands>::Visitor visitor(output, row_tile.end, n, origin, row_tile.group);
  typename KernelTraits<Operands>::Epilogue(shared.epilogue, threadIdx.x, warp, lane)(visitor, acc);
}

template <class Tiling, class Operands, class Rows = UngroupedRows>
int launch_tiles(const Operands& operands, const Output& output, int m, int n, int band_rows,
                 cudaStream_t stream, Rows rows = {}) {
  using Block = typename Tiling::Block;
  constexpr int kBytes = sizeof(typename KernelTraits<Operands>::Shared);
  static_assert(kBytes <= Tiling::Target::max_shared_memory,
                "this tile needs more shared memory than the target has");
  const TileOrder order{rows.max_tiles(m, Block::kM), divide_up(n, Block::kN),
                        divide_up(band_rows, Block::kM)};
  ARCHFIT_OPS_TRY((allow_shared_memory<kernel<Operands, Rows>>(kBytes)));
  kernel<<<order.count(), KernelTraits<Operands>::kThreads, kBytes, stream>>>(operands, output, m,
                                                                              n, order, rows);
  return cudaGetLastError();
}

}  // namespace archfit_ops::gemm2x
