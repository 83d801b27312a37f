// This header is still there, but it used to bring in THC and ATen.
#include_next <THC/THCAtomics.cuh>
#include <ATen/ATen.h>
#include <THC/THC.h>
