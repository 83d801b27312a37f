// How the producer fetches the left operand: tiles of a matrix, or patches of an image.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include <algorithm>

#include "kernels/hopper/tensor_map.cuh"

namespace archfit_ops::hopper {

struct Extents {
  int m, n, k;
};

// TMA is slow to zero-fill, so the box is no taller than the matrix. The tile's remaining rows then
// hold stale data, but their outputs are never stored.
inline int box_rows_for(int rows, int tile_rows, int sharers) {
  return sharers == 1 ? std::min(rows, tile_rows) : tile_rows / sharers;
}

// What is read only once should not push anything else out of L2.
__device__ inline uint64_t cache_hint(bool read_once) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<uint64_t>(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// With kSharers > 1 the box lands in every block of the cluster.
template <int kSharers>
__device__ void load_box(const CUtensorMap& map, uint64_t* barrier, void* to, int row, int column,
                         uint64_t hint) {
  if constexpr (kSharers == 1) {
    cute::SM90_TMA_LOAD_2D::copy(&map, barrier, hint, to, column, row);
  } else {
    cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, barrier, (1 << kSharers) - 1, hint, to, column,
                                           row);
  }
}

template <class Tiling>
struct MatrixOperand {
  using Problem = LinearProblem;

  CUtensorMap map;
  int box_rows, steps;

  static Extents extents(const Problem& problem) { return {problem.m, problem.n, problem.k}; }

  cudaError_t describe(const Problem& problem) {
    box_rows = box_rows_for(problem.m, Tiling::kM, Tiling::kClusterN);
    steps = divide_up(problem.k, Tiling::kK);
    return map_matrix(&map, problem.a, 1, problem.m, problem.k, box_rows, Tiling::kK);
  }

  struct Cursor {
    const MatrixOperand& operand;
    int row, depth = 0;

    __device__ Cursor(const MatrixOperand& operand, int row) : operand(operand), row(row) {}
    __device__ int weight_column() const { return depth; }
    __device__ void advance() { depth += Tiling::kK; }
    __device__ void load(uint64_t* barrier, void* to, uint64_t hint) const {
      load_box<Tiling::kClusterN>(operand.map, barrier, to, row, depth, hint);
    }
  };
};

// Implicit GEMM: a step is kK channels of one filter tap. Channels past the last are zero-filled,
// which cancels the next tap's weights that the same step reads.
template <class Tiling>
struct PatchOperand {
  using Problem = ConvProblem;

  CUtensorMap map;
  int box_rows, steps, channels;
  Window height, width;

  static Extents extents(const Problem& problem) {
    return {problem.batch * problem.height.output * problem.width.output, problem.filters,
            problem.height.filter * problem.width.filter * problem.channels};
  }

  cudaError_t describe(const Problem& problem) {
    box_rows = Tiling::kM / Tiling::kClusterN;
    channels = problem.channels, height = problem.height, width = problem.width;
    steps = height.filter * width.filter * divide_up(channels, Tiling::kK);
    return map_patches(&map, problem, box_rows, Tiling::kK);
  }

  struct Cursor {
    const PatchOperand& operand;
    int sample, top, left, r = 0, s = 0, channel = 0;

    __device__ Cursor(const PatchOperand& operand, int row) : operand(operand) {
      const Window &height = operand.height, &width = operand.width;
      const int line = row / width.output;
      sample = line / height.output;
      top = line % height.output * height.stride - height.padding;
      left = row % width.output * width.stride - width.padding;
    }

    __device__ int weight_column() const {
      return (r * operand.width.filter + s) * operand.channels + channel;
    }

    __device__ void advance() {
      if ((channel += Tiling::kK) < operand.channels) return;
      channel = 0;
      if (++s == operand.width.filter) s = 0, ++r;
    }

    // No cache hint: every tap reads the image again.
    __device__ void load(uint64_t* barrier, void* to, uint64_t) const {
      const uint16_t right = s * operand.width.dilation, down = r * operand.height.dilation;
      if constexpr (Tiling::kClusterN == 1) {
        cute::SM90_TMA_LOAD_IM2COL_4D::copy(&operand.map, barrier, to, channel, left, top, sample,
                                            right, down);
      } else {
        cute::SM90_TMA_LOAD_IM2COL_MULTICAST_4D::copy(&operand.map, barrier,
                                                      (1 << Tiling::kClusterN) - 1, to, channel,
                                                      left, top, sample, right, down);
      }
    }
  };
};

}  // namespace archfit_ops::hopper
