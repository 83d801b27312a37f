#pragma once
#include <ATen/cuda/AsmUtils.cuh>

using at::cuda::Bitfield;
using at::cuda::getLaneId;
using at::cuda::getLaneMaskGe;
using at::cuda::getLaneMaskGt;
using at::cuda::getLaneMaskLe;
using at::cuda::getLaneMaskLt;
