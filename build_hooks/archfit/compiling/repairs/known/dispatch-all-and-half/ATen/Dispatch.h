#pragma once
#include_next <ATen/Dispatch.h>

#define AT_DISPATCH_ALL_TYPES_AND_HALF(...) \
  AT_DISPATCH_ALL_TYPES_AND(at::ScalarType::Half, __VA_ARGS__)
