// This header is still there, but it used to bring in THC.
#include_next <ATen/cuda/CUDAApplyUtils.cuh>
#include <THC/THCAtomics.cuh>
