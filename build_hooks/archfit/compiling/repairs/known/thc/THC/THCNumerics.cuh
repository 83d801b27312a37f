// Many include it and use nothing of it. A use of THCNumerics gets an explanation.
#include <ATen/ATen.h>

#include <ATen/cuda/NumericLimits.cuh>
