#pragma once

template <int kRadius>
__global__ void window_sum(const float* in, float* out, int size) {
  const int center = blockIdx.x * blockDim.x + threadIdx.x;
  if (center >= size) return;
  float sum = 0;
#pragma unroll
  for (int i = center - kRadius; i <= center + kRadius; ++i) {
    if (0 <= i && i < size) sum += in[i];
  }
  out[center] = sum;
}
