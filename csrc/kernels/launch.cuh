// Helpers for launching kernels. They avoid repeating slow driver calls on every launch.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#include <atomic>

#define ARCHFIT_OPS_TRY(call)                                                    \
  do {                                                                           \
    if (const cudaError_t status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace archfit_ops {

template <class T>
__host__ __device__ constexpr T divide_up(T dividend, T divisor) {
  return dividend / divisor + (dividend % divisor != 0);
}

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

inline cudaError_t count_multiprocessors(int* count) {
  int device;
  ARCHFIT_OPS_TRY(cudaGetDevice(&device));
  return cudaDeviceGetAttribute(count, cudaDevAttrMultiProcessorCount, device);
}

// Lets a kernel use more than 48 KB of dynamic shared memory. It does so once for each device.
template <auto kKernel>
cudaError_t allow_shared_memory(int bytes) {
  static std::atomic<uint64_t> done{0};
  int device;
  ARCHFIT_OPS_TRY(cudaGetDevice(&device));
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (done.load(std::memory_order_acquire) & bit) return cudaSuccess;
  ARCHFIT_OPS_TRY(
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  done.fetch_or(bit, std::memory_order_release);
  return cudaSuccess;
}

// Returns the number of blocks for a grid-stride loop over `items`.
inline unsigned grid_for(int64_t items, int threads) {
  const int64_t blocks = divide_up<int64_t>(items, threads);
  return blocks < (1 << 20) ? blocks : (1 << 20);
}

__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

// Returns whether programmatic dependent launch can be used. Before CUDA 12.3, a graph cannot
// capture it. The driver does the capturing, and may be older than the toolkit.
inline bool launches_may_overlap() {
  static const bool may = [] {
    int driver = 0;
    return CUDART_VERSION >= 12030 && cudaDriverGetVersion(&driver) == cudaSuccess &&
           driver >= 12030;
  }();
  return may;
}

// Lets the next kernel start early, if it was launched with `early_start`. That kernel still waits
// for this one's results.
__device__ inline void release_dependent_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel that was launched early must call this before it touches global memory.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Returns the attribute for programmatic dependent launch, which lets a kernel start before the
// previous one has ended.
inline cudaLaunchAttribute early_start() {
  cudaLaunchAttribute attribute;
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

// The rasterization order. Tiles are visited column by column within bands of `band` tile rows, so
// that blocks that run at the same time share operands in L2.
struct TileOrder {
  int rows, columns, band;

  __host__ __device__ int count() const { return rows * columns; }

  __device__ int2 operator[](int index) const {
    const int first_row = index / (band * columns) * band;
    const int height = min(band, rows - first_row);
    const int within = index - first_row * columns;
    return {first_row + within % height, within / height};
  }
};

}  // namespace archfit_ops
