// A baseline for int8_linear: a GEMM from CUTLASS's collective builder for Hopper, with a row
// scale, a column scale and a bf16 result. cutlass_builder.py compiles it once for each tile.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace {

using namespace cute;
namespace epilogue = cutlass::epilogue;
namespace fusion = cutlass::epilogue::fusion;
namespace gemm = cutlass::gemm;
using Bfloat16 = cutlass::bfloat16_t;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Tile = Shape<Int<PEER_TILE_M>, Int<PEER_TILE_N>, Int<PEER_TILE_K>>;
using Cluster = Shape<Int<PEER_CLUSTER_M>, Int<PEER_CLUSTER_N>, _1>;
using Schedule = std::conditional_t<PEER_PINGPONG, gemm::KernelTmaWarpSpecializedPingpong,
                                    gemm::KernelTmaWarpSpecialized>;

template <class Result>
using Multiply = fusion::Sm90Compute<cutlass::multiplies, Result, float,
                                     cutlass::FloatRoundStyle::round_to_nearest>;
using RowScale = fusion::Sm90ColBroadcast<0, Tile, float>;
using ColumnScale = fusion::Sm90RowBroadcast<0, Tile, float>;
using Scaled = fusion::Sm90EVT<Multiply<Bfloat16>, ColumnScale,
                               fusion::Sm90EVT<Multiply<float>, RowScale, fusion::Sm90AccFetch>>;

using Epilogue = epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto, int32_t, float,
    void, RowMajor, 8, Bfloat16, RowMajor, 8, epilogue::TmaWarpSpecialized, Scaled>::CollectiveOp;
using Stages = gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Mainloop = gemm::collective::CollectiveBuilder<Sm90, OpClassTensorOp, int8_t, RowMajor, 16,
                                                     int8_t, ColumnMajor, 16, int32_t, Tile,
                                                     Cluster, Stages, Schedule>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue,
                                           gemm::PersistentScheduler>;

}  // namespace

extern "C" int multiply(const int8_t* a, const float* scale, const int8_t* w, const float* w_scale,
                        Bfloat16* y, int m, int n, int k, cudaStream_t stream) {
  const Kernel::StrideA operand_stride{k, _1{}, 0};
  const Kernel::StrideD result_stride{n, _1{}, 0};
  const Scaled::Arguments scales{{w_scale}, {{scale}, {}, {}}, {}};
  const Kernel::Arguments arguments{gemm::GemmUniversalMode::kGemm,
                                    {m, n, k, 1},
                                    {a, operand_stride, w, operand_stride},
                                    {scales, nullptr, result_stride, y, result_stride}};
  gemm::device::GemmUniversalAdapter<Kernel> product;
  cutlass::Status status = product.can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = product.run(arguments, nullptr, stream);
  return static_cast<int>(status);
}
