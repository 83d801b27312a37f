#pragma once
#include_next <cuda.h>

// Without parameters, the new function makes an ordinary context.
extern "C++" inline CUresult cuCtxCreate(CUcontext* context, unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}
