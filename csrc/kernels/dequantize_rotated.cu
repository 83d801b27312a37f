// Dequantizes int8 rows and undoes their Hadamard rotation.
#include "kernels/hadamard_chunks.cuh"
#include "kernels/launch.cuh"

namespace archfit_ops {
namespace {

using namespace hadamard;

// The loop's condition is the same for a whole warp, because the shuffles need every lane.
template <class T, int kItems>
__global__ void dequantize_rows(const DequantizeProblem problem, int chunks_per_row) {
  const int columns = problem.columns, lane = threadIdx.x % 32;
  for (int64_t i = grid_thread(); i - lane < problem.rows * chunks_per_row; i += grid_threads()) {
    const int64_t row = i / chunks_per_row;
    const int column = i % chunks_per_row * kItems, end = row < problem.rows ? columns : 0;
    const auto q = load<kItems>(problem.q + row * columns, column, end);
    const float scale = row < problem.rows ? problem.scale[row] : 0.0f;
    Chunk<kItems> chunk;
#pragma unroll
    for (int j = 0; j < kItems; ++j) chunk.values.items[j] = __fmul_rn(q.items[j], scale);
    chunk.unrotate(column, columns);
    Packed<T, kItems> x;
#pragma unroll
    for (int j = 0; j < kItems; ++j) round_into(x.items[j], chunk.values.items[j]);
    store(static_cast<T*>(problem.x) + row * columns, column, end, x);
  }
}

template <class T, int kItems>
cudaError_t launch_dequantize(const DequantizeProblem& problem, cudaStream_t stream) {
  const int chunks = divide_up<int>(problem.columns, kBlock) * Chunk<kItems>::kLanes;
  const unsigned blocks = grid_for(problem.rows * chunks, 256);
  dequantize_rows<T, kItems><<<blocks, 256, 0, stream>>>(problem, chunks);
  return cudaGetLastError();
}

}  // namespace

int archfit_ops_dequantize_rotated(const DequantizeProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    const bool vectors = problem->columns % 8 == 0 && is_aligned(problem->q, 8);
    const auto launch = vectors ? launch_dequantize<T, 8> : launch_dequantize<T, 2>;
    return launch(*problem, static_cast<cudaStream_t>(stream));
  });
}

}  // namespace archfit_ops
