// The producer's TMA loads: tiles of a matrix, or im2col patches of an image.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include <algorithm>

#include "kernels/hopper/tensor_map.cuh"

namespace archfit_ops::hopper {

struct GemmExtents {
  int m, n, k;
};

// Returns the L2 eviction hint. Data that is read only once should not evict anything else.
__device__ inline uint64_t cache_hint(bool read_once) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<uint64_t>(read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// TMA boxes that start at `from_row` or later have only `rows` rows.
struct ShorterBoxes {
  int from_row, rows;
};

// Loads tiles of kRows rows from a matrix. Each of kMulticastBlocks blocks loads one TMA box of the
// tile, and multicasts it to all of them.
//
// TMA takes several times as long to zero-fill a row as to load one, so the last box is shortened
// to end with the matrix. The tile's remaining rows then hold stale data, but their outputs are
// never stored. With tiles of two widths, the shorter boxes are those of the narrow tiles instead.
template <int kRows, int kMulticastBlocks, int kK>
struct TmaBoxes {
  static constexpr int kBoxRows = kRows / kMulticastBlocks;

  CUtensorMap whole, short_map;
  ShorterBoxes shorter;
  int rows;

  static ShorterBoxes at_end_of(int rows) {
    const int last_rows = rows > kBoxRows ? rows % kBoxRows : 0;
    return {rows - last_rows, last_rows};
  }

  // Encodes the tensor maps. `data` holds `groups` matrices of this size, one after another.
  cudaError_t describe(const void* data, int rows_, int columns, ShorterBoxes shorter_,
                       int groups = 1) {
    rows = rows_, shorter = shorter_;
    const auto map = [&](CUtensorMap* into, int box_rows) {
      return map_matrix(into, data, 1, groups * rows, columns, box_rows, kK);
    };
    if (shorter.from_row < rows) ARCHFIT_OPS_TRY(map(&short_map, shorter.rows));
    return map(&whole, std::min(rows, kBoxRows));
  }

  __device__ void prefetch() const {
    cute::prefetch_tma_descriptor(&whole);
    if (shorter.from_row < rows) cute::prefetch_tma_descriptor(&short_map);
  }

  // Returns the tensor map for the box that starts at this row, or null past the matrix's end.
  __device__ const CUtensorMap* map_at(int row) const {
    return row >= rows ? nullptr : row >= shorter.from_row ? &short_map : &whole;
  }

  // Returns the bytes that the whole cluster loads in one step, for the tile starting at this row.
  __device__ int bytes_at(int row) const {
    int loaded = 0;
#pragma unroll
    for (int block = 0; block < kMulticastBlocks; ++block) {
      const int first = row + block * kBoxRows;
      loaded += first >= rows ? 0 : first >= shorter.from_row ? shorter.rows : min(rows, kBoxRows);
    }
    return loaded * kK;
  }

  __device__ static void load(const CUtensorMap* map, uint64_t* barrier, void* to, int row,
                              int column, uint64_t hint) {
    if (map == nullptr) return;
    if constexpr (kMulticastBlocks == 1) {
      cute::SM90_TMA_LOAD_2D::copy(map, barrier, hint, to, column, row);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, barrier, (1 << kMulticastBlocks) - 1, hint, to,
                                             column, row);
    }
  }
};

template <class Tiling>
using WeightBoxes = TmaBoxes<Tiling::kN, Tiling::kClusterM, Tiling::kK>;

template <class Tiling>
struct MatrixOperand : TmaBoxes<Tiling::kM, Tiling::kClusterN, Tiling::kK> {
  using Problem = LinearProblem;

  int steps;

  static GemmExtents extents(const Problem& problem) { return {problem.m, problem.n, problem.k}; }

  cudaError_t describe(const Problem& problem) {
    steps = divide_up(problem.k, Tiling::kK);
    return MatrixOperand::TmaBoxes::describe(problem.a, problem.m, problem.k,
                                             this->at_end_of(problem.m));
  }

  struct Cursor {
    const CUtensorMap* map;
    int row, depth = 0;

    __device__ Cursor(const MatrixOperand& operand, int row) : map(operand.map_at(row)), row(row) {}
    __device__ int weight_column() const { return depth; }
    __device__ void advance() { depth += Tiling::kK; }
    __device__ void load(uint64_t* barrier, void* to, uint64_t hint) const {
      MatrixOperand::load(map, barrier, to, row, depth, hint);
    }
  };
};

// The left operand of an implicit GEMM. Each step loads kK channels of one filter tap. Channels
// past the last are zero-filled, which cancels the next tap's weights that the same step reads.
template <class Tiling>
struct PatchOperand {
  using Problem = ConvProblem;

  CUtensorMap map;
  int steps, channels;
  Window height, width;

  static GemmExtents extents(const Problem& problem) {
    return {problem.batch * problem.height.output * problem.width.output, problem.filters,
            problem.height.filter * problem.width.filter * problem.channels};
  }

  cudaError_t describe(const Problem& problem) {
    channels = problem.channels, height = problem.height, width = problem.width;
    steps = height.filter * width.filter * divide_up(channels, Tiling::kK);
    return map_patches(&map, problem, Tiling::kM / Tiling::kClusterN, Tiling::kK);
  }

  __device__ void prefetch() const { cute::prefetch_tma_descriptor(&map); }
  __device__ static int bytes_at(int) { return Tiling::kM * Tiling::kK; }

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

    // The cache hint is ignored, because every filter tap reads the image again.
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
