// Before CUDA 12.8 cub has no macro that disables only its own NVTX ranges. So NVTX_DISABLE is
// defined for this header alone, and the package's ranges stay on.
#pragma once
#pragma push_macro("NVTX_DISABLE")
#undef NVTX_DISABLE
#define NVTX_DISABLE
#include_next <cub/detail/nvtx.cuh>
#pragma pop_macro("NVTX_DISABLE")
