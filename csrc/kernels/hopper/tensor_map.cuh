// Encodes TMA descriptors. The driver's encoders are looked up at run time, so that nothing has to
// link against libcuda. Descriptors are not cached, since encoding one takes 0.1 microseconds.
#pragma once

#include <cuda.h>

#include "kernels/launch.cuh"
#include "kernels/problems.h"

namespace archfit_ops::hopper {

inline void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return function;
}

template <class Function, class... Arguments>
cudaError_t call_encoder(void* function, Arguments... arguments) {
  if (function == nullptr) return cudaErrorInsufficientDriver;
  const auto encode = reinterpret_cast<Function*>(function);
  CUresult result = encode(arguments...);
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A new thread, such as autograd's, has no context until the runtime binds one.
    int device;
    ARCHFIT_OPS_TRY(cudaGetDevice(&device));
    ARCHFIT_OPS_TRY(cudaSetDevice(device));
    result = encode(arguments...);
  }
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

constexpr CUtensorMapSwizzle swizzle_for(int row_bytes) {
  return row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
}

// Encodes the tensor map of a row-major matrix of 1-, 2- or 4-byte elements. Its boxes are 64 or
// 128 bytes wide.
inline cudaError_t map_matrix(CUtensorMap* map, const void* data, int element_bytes, int rows,
                              int columns, int box_rows, int box_bytes) {
  static void* const encoder = driver_function("cuTensorMapEncodeTiled");
  const CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint64_t extents[] = {cuuint64_t(columns), cuuint64_t(rows)};
  const cuuint64_t pitch = cuuint64_t(columns) * element_bytes;
  const cuuint32_t box[] = {cuuint32_t(box_bytes / element_bytes), cuuint32_t(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return call_encoder<decltype(cuTensorMapEncodeTiled)>(
      encoder, map, type, 2, const_cast<void*>(data), extents, &pitch, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// Encodes the im2col tensor map of a convolution's input. A box holds one filter tap for `box_rows`
// output pixels.
inline cudaError_t map_patches(CUtensorMap* map, const ConvProblem& problem, int box_rows,
                               int box_bytes) {
  static void* const encoder = driver_function("cuTensorMapEncodeIm2col");
  const Window &height = problem.height, &width = problem.width;
  const cuuint64_t extents[] = {cuuint64_t(problem.channels), cuuint64_t(width.input),
                                cuuint64_t(height.input), cuuint64_t(problem.batch)};
  const cuuint64_t pitches[] = {extents[0], extents[0] * extents[1],
                                extents[0] * extents[1] * extents[2]};
  const int lower[] = {-width.padding, -height.padding};
  const int upper[] = {width.padding - (width.filter - 1) * width.dilation,
                       height.padding - (height.filter - 1) * height.dilation};
  const cuuint32_t steps[] = {1, cuuint32_t(width.stride), cuuint32_t(height.stride), 1};
  return call_encoder<decltype(cuTensorMapEncodeIm2col)>(
      encoder, map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<int8_t*>(problem.x), extents,
      pitches, lower, upper, box_bytes, box_rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle_for(box_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace archfit_ops::hopper
