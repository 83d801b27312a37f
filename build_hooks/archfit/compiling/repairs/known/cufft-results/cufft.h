// Restores the removed error codes. No newer code reuses their values.
#pragma once
#include_next <cufft.h>

constexpr auto CUFFT_INCOMPLETE_PARAMETER_LIST = static_cast<cufftResult>(10);
constexpr auto CUFFT_PARSE_ERROR = static_cast<cufftResult>(12);
constexpr auto CUFFT_LICENSE_ERROR = static_cast<cufftResult>(15);
