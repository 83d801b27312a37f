#include <torch/csrc/stable/accelerator.h>

#include "softshrink.h"

constexpr int threads = 256;

__global__ void shrink_all(const float* in, float* out, int64_t count, float by) {
  int64_t i = int64_t{blockIdx.x} * threads + threadIdx.x;
  if (i < count) out[i] = shrink(in[i], by);
}

static Tensor on_gpu(const Tensor& input, double by) {
  torch::stable::accelerator::DeviceGuard guard(input.get_device_index());
  Tensor x = dense_floats(input), y = torch::stable::empty_like(x);
  if (x.numel() == 0) return y;
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  shrink_all<<<(x.numel() + threads - 1) / threads, threads, 0, cudaStream_t(stream)>>>(
      x.const_data_ptr<float>(), y.mutable_data_ptr<float>(), x.numel(), by);
  cudaError_t status = cudaGetLastError();
  STD_TORCH_CHECK(status == cudaSuccess, cudaGetErrorString(status));
  return y;
}

STABLE_TORCH_LIBRARY_IMPL(softshrink, CUDA, m) { m.impl("softshrink", TORCH_BOX(&on_gpu)); }

EMPTY_MODULE(_cuda)
