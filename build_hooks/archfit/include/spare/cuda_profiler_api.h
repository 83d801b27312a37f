// NVIDIA's compiler wheels lack this header, though the runtime library exports both functions.
#pragma once
#include <driver_types.h>

#ifdef __cplusplus
extern "C" {
#endif
__host__ cudaError_t CUDARTAPI cudaProfilerStart(void);
__host__ cudaError_t CUDARTAPI cudaProfilerStop(void);
#ifdef __cplusplus
}
#endif
