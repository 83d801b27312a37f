#include <cstdint>

__global__ void axpy_kernel(float a, const float* x, float* y, int64_t size) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size) y[i] += a * x[i];
}

void launch_axpy(float a, const float* x, float* y, int64_t size, cudaStream_t stream) {
  axpy_kernel<<<(size + 255) / 256, 256, 0, stream>>>(a, x, y, size);
}
