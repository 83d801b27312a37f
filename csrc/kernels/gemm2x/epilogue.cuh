// The epilogue visitor, which scales and stores the accumulators that CUTLASS passes it row by row.
#pragma once

#include <cutlass/array.h>
#include <cutlass/matrix_coord.h>

#include "kernels/static_scales.cuh"

namespace archfit_ops::gemm2x {

template <class TileIterator>
class OutputVisitor {
  using ThreadMap = typename TileIterator::ThreadMap;

 public:
  static constexpr int kIterations = TileIterator::kIterations;
  static constexpr int kElementsPerAccess = TileIterator::kElementsPerAccess;

  __device__ OutputVisitor(const Output& output, int rows, int columns, int2 origin, int group)
      : output_(output),
        rows_(rows),
        columns_(columns),
        group_(group),
        position_({}, nullptr, {rows, columns}, threadIdx.x, {origin.x, origin.y}) {}

  __device__ void begin_epilogue() {
    if (output_.dtype == Dtype::kInt8) requantizer_ = Requantizer(output_);
#pragma unroll
    for (int i = 0; i < ThreadMap::Iterations::kColumn; ++i) {
      const int column = position_.thread_start_column() + i * ThreadMap::Delta::kColumn;
#pragma unroll
      for (int j = 0; j < kElementsPerAccess; ++j) {
        terms_[i][j] = RawScaleBias(output_, column + j, columns_, group_).convert(output_);
        if (output_.dtype != Dtype::kInt8) continue;
        const RawNorm norm(output_.finish.norm, column + j, columns_);
        terms_[i][j] = requantizer_.fold(terms_[i][j], norm, output_.finish.norm);
      }
    }
  }

  __device__ void visit(int, int, int column_index, int fragment,
                        const cutlass::Array<int32_t, kElementsPerAccess>& acc) {
    const auto at = position_.thread_start() + ThreadMap::iteration_offset(fragment);
    if (at.row() >= rows_ || at.column() >= columns_) return;
    if (output_.dtype == Dtype::kInt8) return store(requantized(acc, column_index, at), at);
    const float row_scale = load_row_scale(output_, at.row(), rows_);
    with_dtype(output_.dtype, [&](auto tag) {
      using T = decltype(tag);
      Packed<T, kElementsPerAccess> values;
#pragma unroll
      for (int j = 0; j < kElementsPerAccess; ++j) {
        round_into(values.items[j], rescale(acc[j], row_scale, terms_[column_index][j]));
      }
      store(values, at);
    });
  }

  __device__ void end_step(int) { ++position_; }

  // CUTLASS's visitor concept requires these hooks too.
  __device__ void begin_step(int) {}
  __device__ void begin_row(int) {}
  __device__ void end_row(int) {}
  __device__ void end_epilogue() {}

 private:
  using Bytes = Packed<int8_t, kElementsPerAccess>;

  __device__ int64_t offset(cutlass::MatrixCoord at) const {
    return int64_t{at.row()} * columns_ + at.column();
  }

  __device__ Bytes load_residual(cutlass::MatrixCoord at) const {
    Bytes values{};
    if (output_.finish.residual == nullptr) return values;
    const int8_t* in = static_cast<const int8_t*>(output_.finish.residual) + offset(at);
    if (columns_ % kElementsPerAccess == 0) return *reinterpret_cast<const Bytes*>(in);
#pragma unroll
    for (int j = 0; j < kElementsPerAccess; ++j) {
      if (at.column() + j < columns_) values.items[j] = in[j];
    }
    return values;
  }

  __device__ Bytes requantized(const cutlass::Array<int32_t, kElementsPerAccess>& acc,
                               int column_index, cutlass::MatrixCoord at) const {
    Bytes values = load_residual(at);
#pragma unroll
    for (int j = 0; j < kElementsPerAccess; ++j) {
      values.items[j] = requantizer_(acc[j], terms_[column_index][j], float(values.items[j]));
    }
    return values;
  }

  template <class T>
  __device__ void store(const Packed<T, kElementsPerAccess>& values,
                        cutlass::MatrixCoord at) const {
    T* out = static_cast<T*>(output_.data) + offset(at);
    if (columns_ % kElementsPerAccess == 0) {
      *reinterpret_cast<Packed<T, kElementsPerAccess>*>(out) = values;
      return;
    }
#pragma unroll
    for (int j = 0; j < kElementsPerAccess; ++j) {
      if (at.column() + j < columns_) out[j] = values.items[j];
    }
  }

  const Output& output_;
  const int rows_, columns_, group_;
  TileIterator position_;  // used for its coordinates only
  ScaleBias terms_[ThreadMap::Iterations::kColumn][kElementsPerAccess];
  Requantizer requantizer_;
};

}  // namespace archfit_ops::gemm2x
