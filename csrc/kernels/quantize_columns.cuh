// Rotates and quantizes a matrix's columns, and writes them as rows, to make the operands of the
// backward matmuls. One pass finds each column's largest magnitude, and a second quantizes.
#pragma once

#include "kernels/absmax.cuh"
#include "kernels/hadamard.cuh"
#include "kernels/halves.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops::quantize_columns {

using hadamard::kBlock;

// A thread holds one Hadamard block of two neighbouring columns, so rotating needs no shuffle.
using Pair = hadamard::Chunk<kBlock>[2];
constexpr int kTileColumns = 2 * 32;

// Loads a whole block before it converts any of it, so that all the loads are in flight together.
template <class Raw, class Convert>
__device__ __forceinline__ void load(const ColumnsProblem& problem, int row, int column, Pair& pair,
                                     Convert convert) {
  const int pitch = problem.columns / 2;
  const int rows = column < problem.columns ? problem.rows - row : 0;
  const Raw* x = static_cast<const Raw*>(problem.x) + int64_t{row} * pitch + column / 2;
  Raw loaded[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i, x += pitch) loaded[i] = i < rows ? *x : Raw{};
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    const float2 values = convert(loaded[i], i);
    pair[0].values.items[i] = values.x, pair[1].values.items[i] = values.y;
  }
}

__device__ __forceinline__ void load(const ColumnsProblem& problem, int row, int column,
                                     Pair& pair) {
  if (problem.row_scale) {
    const auto scale_of = [&](int at) { return at < problem.rows ? problem.row_scale[at] : 0.0f; };
    const float scales[] = {scale_of(row + threadIdx.x), scale_of(row + 32 + threadIdx.x)};
    load<uint16_t>(problem, row, column, pair, [&](uint16_t two, int i) {
      const float scale = __shfl_sync(~0u, scales[i / 32], i % 32);
      // The float 2^23 + 128 + q has q + 128 as its low byte. Building that by hand is faster than
      // an int-to-float conversion.
      const auto value = [&](int selector) {
        const uint32_t bits = __byte_perm(two ^ 0x8080, 0x4b000000, selector);
        return __fmul_rn(__uint_as_float(bits) - 8388736.0f, scale);
      };
      return float2{value(0x7440), value(0x7441)};
    });
  } else if (problem.dtype == Dtype::kFloat32) {
    load<float2>(problem, row, column, pair, [](float2 two, int) { return two; });
  } else {
    const bool is_half = problem.dtype == Dtype::kFloat16;
    load<uint32_t>(problem, row, column, pair, [=](uint32_t two, int) {
      return is_half ? unpack(__half{}, two) : unpack(__nv_bfloat16{}, two);
    });
  }
}

// This kernel runs both passes. A block's warps take consecutive Hadamard blocks of the same
// columns. The second pass goes backwards, to start with what the first left in L2.
template <class Target, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 12 / kWarps)
    kernel(const ColumnsProblem problem, const bool is_second_pass) {
  constexpr int kVectors = kBlock / 16, kTileVectors = kWarps * kVectors;
  using Vector = Packed<uint32_t, 4>;
  __shared__ Vector tile[2][32][kTileVectors + 1];  // the padding avoids bank conflicts

  release_dependent_launch();
  const int across = divide_up(problem.columns, kTileColumns);
  const int index = is_second_pass ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int first_row = index / across * kWarps * kBlock;
  const int first_column = index % across * kTileColumns, column = first_column + 2 * threadIdx.x;
  uint2 absmax{};
  if (is_second_pass && column < problem.columns) {
    absmax = *reinterpret_cast<const uint2*>(problem.workspace + column);
  }
  Pair pair;
  load(problem, first_row + threadIdx.y * kBlock, column, pair);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    pair[j].rotate(0, kBlock);
    if (column >= problem.columns) continue;
    if (!is_second_pass) {
      atomicMax(problem.workspace + column + j, quantize::float_absmax_bits(0, pair[j].values));
      continue;
    }
    const quantize::Quantizer quantizer(j == 0 ? absmax.x : absmax.y);
    if (first_row == 0 && threadIdx.y == 0) problem.scale[column + j] = quantizer.scale();
    const auto words = quantizer.as_words(pair[j].values);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint32_t* four = words.items + 4 * i;
      tile[j][threadIdx.x][threadIdx.y * kVectors + i] = {{four[0], four[1], four[2], four[3]}};
    }
  }
  if (!is_second_pass) return;

  __syncthreads();
  const int length = divide_up(problem.rows, kBlock) * kBlock;
#pragma unroll
  for (int turn = 0; turn < 2 * kVectors; ++turn) {
    const int i = (turn * kWarps + threadIdx.y) * 32 + threadIdx.x;
    const int line = i / kTileVectors, vector = i % kTileVectors, at = first_row + vector * 16;
    if (first_column + line >= problem.columns || at >= length) continue;
    *reinterpret_cast<Vector*>(problem.q + int64_t{first_column + line} * length + at) =
        tile[line % 2][line / 2][vector];
  }
}

template <class Target, int kWarps>
int launch(const ColumnsProblem& problem, cudaStream_t stream) {
  const unsigned blocks =
      divide_up(problem.rows, kWarps * kBlock) * divide_up(problem.columns, kTileColumns);
  ARCHFIT_OPS_TRY(
      cudaMemsetAsync(problem.workspace, 0, problem.columns * sizeof(uint32_t), stream));
  for (const bool is_second_pass : {false, true}) {
    kernel<Target, kWarps><<<blocks, dim3(32, kWarps), 0, stream>>>(problem, is_second_pass);
  }
  return cudaGetLastError();
}

}  // namespace archfit_ops::quantize_columns
