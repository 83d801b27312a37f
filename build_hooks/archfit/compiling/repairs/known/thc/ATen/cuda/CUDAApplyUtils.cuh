// torch still has this header, but old code relies on it to include THC.
#include_next <ATen/cuda/CUDAApplyUtils.cuh>
#include <THC/THCAtomics.cuh>
