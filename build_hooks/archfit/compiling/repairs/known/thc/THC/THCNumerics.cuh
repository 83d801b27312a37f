// Many sources include this header but use nothing from it. For those that use THCNumerics,
// th-tensors.toml explains the error.
#include <ATen/ATen.h>

#include <ATen/cuda/NumericLimits.cuh>
