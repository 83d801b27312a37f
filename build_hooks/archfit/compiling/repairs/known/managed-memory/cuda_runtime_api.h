#pragma once
#include_next <cuda_runtime_api.h>

extern "C++" {
namespace archfit_managed {
inline cudaMemLocation location(int device) {
  if (device == cudaCpuDeviceId) return {cudaMemLocationTypeHost, 0};
  return {cudaMemLocationTypeDevice, device};
}
}  // namespace archfit_managed

inline cudaError_t cudaMemPrefetchAsync(const void* pointer, size_t bytes, int device,
                                        cudaStream_t stream = 0) {
  return cudaMemPrefetchAsync(pointer, bytes, archfit_managed::location(device), 0, stream);
}

inline cudaError_t cudaMemAdvise(const void* pointer, size_t bytes, cudaMemoryAdvise advice,
                                 int device) {
  return cudaMemAdvise(pointer, bytes, advice, archfit_managed::location(device));
}
}
