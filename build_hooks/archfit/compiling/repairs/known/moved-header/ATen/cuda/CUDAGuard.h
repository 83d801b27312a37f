#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
