#pragma once
#include_next <cub/thread/thread_operators.cuh>
#include <cuda/functional>
#include <cuda/std/functional>

CUB_NAMESPACE_BEGIN
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
using Sum = ::cuda::std::plus<>;
using Difference = ::cuda::std::minus<>;
using Division = ::cuda::std::divides<>;
using Equality = ::cuda::std::equal_to<>;
using Inequality = ::cuda::std::not_equal_to<>;
CUB_NAMESPACE_END
