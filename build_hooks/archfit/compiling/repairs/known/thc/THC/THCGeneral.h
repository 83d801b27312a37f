// THC's state, streams, memory and checks, on top of ATen.
#pragma once
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/Exceptions.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda.h>
#include <cuda_runtime.h>

// ATen now keeps all that it held, so no function here reads it.
struct THCState {};

#define THCudaCheck(status) C10_CUDA_CHECK(status)
#define THCublasCheck(status) TORCH_CUDABLAS_CHECK(status)
#ifndef THArgCheck
#define THArgCheck(condition, position, ...) \
  TORCH_CHECK(condition, "invalid argument ", position, ": ", archfit_thc::format(__VA_ARGS__))
#endif

namespace archfit_thc {
template <typename... Values>
std::string format(const char* pattern, Values... values) {
  char text[2048];
  snprintf(text, sizeof(text), pattern, values..., 0);
  return text;
}

struct State {};
inline THCState* operator->*(bool, State) {
  static THCState state;
  return &state;
}
}  // namespace archfit_thc

// These two methods of at::Context returned the state. A macro cannot add a method, so it calls a
// harmless one and swaps the result. CUDA starts at the first allocation, as it does for a tensor.
#define lazyInitCUDA() hasOpenMP()->*archfit_thc::State()
#define getTHCState() hasOpenMP()->*archfit_thc::State()

inline cudaStream_t THCState_getCurrentStream(THCState*) {
  return at::cuda::getCurrentCUDAStream();
}

inline cudaStream_t THCState_getCurrentStreamOnDevice(THCState*, int device) {
  return at::cuda::getCurrentCUDAStream(device);
}

inline cublasHandle_t THCState_getCurrentBlasHandle(THCState*) {
  return at::cuda::getCurrentCUDABlasHandle();
}

inline void* THCudaMalloc(THCState*, size_t bytes) {
  at::empty({0}, at::device(at::kCUDA));  // starts the allocator
  return c10::cuda::CUDACachingAllocator::raw_alloc(bytes);
}

inline void THCudaFree(THCState*, void* pointer) {
  c10::cuda::CUDACachingAllocator::raw_delete(pointer);
}
