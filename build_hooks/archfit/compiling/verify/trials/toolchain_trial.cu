// Uses what any CUDA source needs from nvcc, its host compiler and the C library.
#include <cuda_fp16.h>

#include <type_traits>

#if defined(TORCH_TARGET_VERSION)
#include <torch/csrc/stable/tensor.h>
#elif defined(TORCH_EXTENSION_NAME)
#include <c10/core/TensorOptions.h>
#endif

__global__ void archfit_trial(__half* out) { *out = __float2half(1.0f); }
void archfit_launch_trial(__half* out) { archfit_trial<<<1, 1>>>(out); }
