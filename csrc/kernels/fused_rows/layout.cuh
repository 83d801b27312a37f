// How the fused row kernel spreads a row over threads.
//
// Four adjacent threads, a quad, take 128 columns as four pieces of 32. Each thread holds 8 columns
// of every piece. A quad therefore loads and stores whole memory sectors, and a piece is one row of
// an MMA operand.
#pragma once

#include <algorithm>

#include "kernels/halves.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops::fused_rows {

constexpr int kQuad = 4, kPieces = 4, kPieceColumns = kQuad * kHalves, kMaxThreads = 1024;
static_assert(kPieceColumns == kFusedRowMultiple);
static_assert(kMaxThreads * kPieces * kHalves == kMaxFusedRow);

using HalfFragment = Packed<Halves, kPieces>;
using FloatFragment = Packed<Floats, kPieces>;

// Values that the host computes once, since a thread has too little work to amortise them.
struct Layout {
  // A row's threads form segments, each of which lies within one warp.
  int threads, segment_length, segment_shift = 0, segments;
  // A row's sample is (row * sample_factor) >> sample_shift, which is exact below 2^31 rows.
  uint32_t sample_factor, sample_shift = 31;
  float inverse_columns;

  explicit Layout(const FusedRowsProblem& problem) : inverse_columns(1.0f / problem.columns) {
    // Several short segments leave no lanes idle on widths such as 384 or 1,280.
    constexpr int kTargetSegments = 8;
    const int needed = divide_up(problem.columns, kPieces * kHalves);
    int unit = kQuad;
    while (unit < 32 && unit * kTargetSegments < needed) unit *= 2;
    threads = divide_up(needed, unit) * unit;
    segment_length = std::min(threads & -threads, 32), segments = threads / segment_length;
    while (1 << segment_shift < segment_length) ++segment_shift;
    while (int64_t{1} << (sample_shift - 31) < problem.rows_per_sample) ++sample_shift;
    sample_factor = divide_up<uint64_t>(uint64_t{1} << sample_shift, problem.rows_per_sample);
  }
};

// This thread's position in its row. threadIdx.x runs along a row, and threadIdx.y over rows. The
// last rows go first, because L2 still holds what the previous kernel wrote last. Pieces past the
// end read as zeros, because their threads must still take part in shuffles.
struct ThreadPosition {
  uint32_t row, sample, row_in_sample;
  int column;     // the thread's first column
  int remaining;  // the columns from `column` to the row's end; 0 past the last row

  __device__ ThreadPosition(const FusedRowsProblem& problem, const Layout& layout)
      : row((gridDim.x - 1 - blockIdx.x) * blockDim.y + threadIdx.y),
        sample(uint64_t{row} * layout.sample_factor >> layout.sample_shift),
        row_in_sample(row - sample * problem.rows_per_sample),
        column(threadIdx.x / kQuad * kPieces * kPieceColumns + threadIdx.x % kQuad * kHalves),
        remaining(row < problem.rows ? problem.columns - column : 0) {}

  __device__ bool has(int piece) const { return piece * kPieceColumns < remaining; }

  __device__ const Halves* in(const RowOperand& operand) const {
    return static_cast<const Halves*>(operand.data) +
           (uint64_t{sample} * operand.sample_pitch + uint64_t{row_in_sample} * operand.row_pitch +
            uint32_t(column) / kHalves);
  }

  // Loads this thread's pieces of an operand. An absent operand reads as zeros.
  __device__ __forceinline__ HalfFragment load(const RowOperand& operand) const {
    HalfFragment raw{};
    if (operand.data == nullptr) return raw;
    const Halves* at = in(operand);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (has(i)) raw.items[i] = at[i * kQuad];
    }
    return raw;
  }

  template <class Vector>
  __device__ __forceinline__ void store(void* matrix, int columns,
                                        const Packed<Vector, kPieces>& vectors) const {
    Vector* at = static_cast<Vector*>(matrix) +
                 (uint64_t{row} * (uint32_t(columns) / kHalves) + uint32_t(column) / kHalves);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (has(i)) at[i * kQuad] = vectors.items[i];
    }
  }
};

// Reduces a value over a row's threads, and returns the result to all of them. Each call in a
// kernel needs its own kCallSite, which gives it its own shared memory.
template <int kCallSite, class Value, class Combine>
__device__ __forceinline__ Value reduce_row(const Layout& layout, Value value, Combine combine) {
  __shared__ Value per_segment[kMaxThreads / kQuad];
  const int length = layout.segment_length, segments = layout.segments;
  const auto with_lane = [&](int offset) {
    value = combine(value, __shfl_xor_sync(~0u, value, offset));
  };
  with_lane(1), with_lane(2);
#pragma unroll
  for (int offset = kQuad; offset < 32; offset *= 2) {
    if (offset >= length) break;
    with_lane(offset);
  }
  if (segments == 1) return value;
  const int lane = threadIdx.x % kQuad;
  Value* own = per_segment + threadIdx.y * segments;
  if ((threadIdx.x & (length - 1)) == 0) own[threadIdx.x >> layout.segment_shift] = value;
  __syncthreads();
  value = lane < segments ? own[lane] : Value{};
#pragma unroll 1
  for (int i = lane + kQuad; i < segments; i += kQuad) value = combine(value, own[i]);
  with_lane(1), with_lane(2);
  return value;
}

}  // namespace archfit_ops::fused_rows
