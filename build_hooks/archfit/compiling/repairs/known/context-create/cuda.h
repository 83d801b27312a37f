#pragma once
#include_next <cuda.h>

// With null creation parameters, CUDA 13's cuCtxCreate makes an ordinary context.
extern "C++" inline CUresult cuCtxCreate(CUcontext* context, unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}
