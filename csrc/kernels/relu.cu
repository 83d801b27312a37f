// ReLU that saves only one bit for each element for its backward pass.
#include "kernels/launch.cuh"
#include "kernels/numerics.cuh"

namespace archfit_ops {
namespace {

// A thread handles the eight elements of one mask byte.
template <class T, bool kBackward>
__global__ void masked_relu(const ReluProblem problem, bool aligned) {
  using Group = Packed<T, 8>;
  for (int64_t i = grid_thread(); i * 8 < problem.elements; i += grid_threads()) {
    const T* in = static_cast<const T*>(problem.in) + i * 8;
    T* out = static_cast<T*>(problem.out) + i * 8;
    const int64_t left = problem.elements - i * 8;
    const bool whole = aligned && left >= 8;

    Group group{};
    if (whole) group = *reinterpret_cast<const Group*>(in);
    uint32_t mask = kBackward ? problem.mask[i] : 0;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (!whole && j < left) group.items[j] = in[j];
      // Written so that NaN passes, as it does in torch.
      if (!kBackward && !(to_float(group.items[j]) <= 0.0f)) mask |= 1 << j;
      if (!(mask >> j & 1)) round_into(group.items[j], 0.0f);
      if (!whole && j < left) out[j] = group.items[j];
    }
    if (whole) *reinterpret_cast<Group*>(out) = group;
    if (!kBackward) problem.mask[i] = mask;
  }
}

template <bool kBackward>
int launch(const ReluProblem& problem, void* stream) {
  const unsigned blocks = grid_for(divide_up<int64_t>(problem.elements, 8), 256);
  const bool aligned = is_aligned(problem.in, 16) && is_aligned(problem.out, 16);
  return with_dtype(problem.dtype, [&](auto tag) {
    masked_relu<decltype(tag), kBackward>
        <<<blocks, 256, 0, static_cast<cudaStream_t>(stream)>>>(problem, aligned);
    return cudaGetLastError();
  });
}

}  // namespace

int archfit_ops_relu(const ReluProblem* problem, void* stream) {
  return launch<false>(*problem, stream);
}

int archfit_ops_relu_backward(const ReluProblem* problem, void* stream) {
  return launch<true>(*problem, stream);
}

}  // namespace archfit_ops
