// The split-K reduction: a cluster's other blocks send their accumulators to the first block's
// shared memory, and the first block adds them to its own.
#pragma once

#include "kernels/hopper/tiling.cuh"

namespace archfit_ops::hopper {

// Each thread sends its accumulators to the thread with the same index in the first block.
template <class Tiling>
class PartialSums {
  static constexpr int kTileThreads = Tiling::kWarpgroupsPerTile * kWarpgroupThreads;
  static constexpr int kVectorsPerMma = Tiling::kN / 8;
  static constexpr int kVectors = Tiling::kMmasPerWarpgroup * kVectorsPerMma;

 public:
  using Accumulators = typename Tiling::Accumulators;
  typename Tiling::Partial& partial;

  __device__ __forceinline__ void send(const Accumulators& acc, int part) const {
    const uint32_t arrived = in_first_block(&partial.arrived);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t* four = &acc[i / kVectorsPerMma][i % kVectorsPerMma * 4];
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(in_first_block(place(part, i))),
          "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]), "r"(arrived)
          : "memory");
    }
  }

  __device__ __forceinline__ void add_to(Accumulators& acc) const {
    if (threadIdx.x % kTileThreads == 0) partial.arrived.arrive_and_expect_tx(sizeof partial.acc);
    partial.arrived.wait(0);
    asm volatile("" ::: "memory");  // the wait does not tell the compiler that memory has changed
#pragma unroll
    for (int part = 1; part < Tiling::kSplitK; ++part) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        uint32_t* four = &acc[i / kVectorsPerMma][i % kVectorsPerMma * 4];
        const uint4 theirs = *place(part, i);
        four[0] += theirs.x, four[1] += theirs.y, four[2] += theirs.z, four[3] += theirs.w;
      }
    }
  }

 private:
  __device__ uint4* place(int part, int i) const {
    return &partial.acc[((part - 1) * kVectors + i) * kTileThreads + threadIdx.x % kTileThreads];
  }

  __device__ static uint32_t in_first_block(const void* pointer) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(pointer), 0);
  }
};

}  // namespace archfit_ops::hopper
