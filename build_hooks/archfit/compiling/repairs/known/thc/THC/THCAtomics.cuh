// torch still has this header, but old code relies on it to include THC and ATen.
#include_next <THC/THCAtomics.cuh>
#include <ATen/ATen.h>
#include <THC/THC.h>
