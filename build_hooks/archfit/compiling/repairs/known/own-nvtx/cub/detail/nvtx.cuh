// Before CUDA 12.8 cub had no switch of its own. The package's ranges must stay on.
#pragma once
#pragma push_macro("NVTX_DISABLE")
#undef NVTX_DISABLE
#define NVTX_DISABLE
#include_next <cub/detail/nvtx.cuh>
#pragma pop_macro("NVTX_DISABLE")
