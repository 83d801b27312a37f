// Restores THC's state, streams, allocation and error checks on top of ATen.
#pragma once
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/Exceptions.h>
#include <ATen/ops/empty.h>
#include <TH/THGeneral.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda.h>
#include <cuda_runtime.h>

// The state is empty, because ATen holds everything that THC kept in it.
struct THCState {};

namespace archfit_thc {
struct State {};
inline THCState* operator->*(bool, State) {
  static THCState state;
  return &state;
}

inline void* allocate(size_t bytes) {
  at::empty({0}, at::device(at::kCUDA));  // This starts the allocator.
  return c10::cuda::CUDACachingAllocator::raw_alloc(bytes);
}
}  // namespace archfit_thc

// These two removed methods of at::Context returned the state. A macro cannot add a method, so each
// calls a harmless one and replaces its result through operator->*. CUDA is initialized at the
// first allocation, as it is for a tensor.
#define lazyInitCUDA() hasOpenMP()->*archfit_thc::State()
#define getTHCState() hasOpenMP()->*archfit_thc::State()

#define THCudaCheck(status) C10_CUDA_CHECK(status)
#define THCublasCheck(status) TORCH_CUDABLAS_CHECK(status)

// These macros never evaluate `state`. Old code declares it as `extern THCState* state`, a symbol
// that torch has removed.
#define THCState_getCurrentStream(state) at::cuda::getCurrentCUDAStream().stream()
#define THCState_getCurrentStreamOnDevice(state, index) \
  at::cuda::getCurrentCUDAStream(index).stream()
#define THCState_getCurrentBlasHandle(state) at::cuda::getCurrentCUDABlasHandle()
#define THCudaMalloc(state, ...) archfit_thc::allocate(__VA_ARGS__)
#define THCudaFree(state, ...) c10::cuda::CUDACachingAllocator::raw_delete(__VA_ARGS__)
