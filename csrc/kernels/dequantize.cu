// Multiplies int8 rows by their scales, to give floats.
#include "kernels/launch.cuh"
#include "kernels/numerics.cuh"

namespace archfit_ops {
namespace {

template <class T, int kWidth>
__global__ void dequantize(const DequantizeProblem problem) {
  const int64_t row_length = problem.columns / kWidth;
  for (int64_t i = grid_thread(); i < problem.rows * row_length; i += grid_threads()) {
    const auto q = reinterpret_cast<const Packed<int8_t, kWidth>*>(problem.q)[i];
    const float scale = problem.scale[problem.rows == 1 ? 0 : i / row_length];
    Packed<T, kWidth> x;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) round_into(x.items[j], __fmul_rn(q.items[j], scale));
    static_cast<Packed<T, kWidth>*>(problem.x)[i] = x;
  }
}

template <class T, int kWidth>
cudaError_t launch(const DequantizeProblem& problem, cudaStream_t stream) {
  const unsigned blocks = grid_for(problem.rows * problem.columns / kWidth, 256);
  dequantize<T, kWidth><<<blocks, 256, 0, stream>>>(problem);
  return cudaGetLastError();
}

}  // namespace

int archfit_ops_dequantize(const DequantizeProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    constexpr int kWidth = 16 / sizeof(T);
    const bool vectors = problem->columns % kWidth == 0 && is_aligned(problem->q, kWidth);
    return (vectors ? launch<T, kWidth> : launch<T, 1>)(*problem,
                                                        static_cast<cudaStream_t>(stream));
  });
}

}  // namespace archfit_ops
