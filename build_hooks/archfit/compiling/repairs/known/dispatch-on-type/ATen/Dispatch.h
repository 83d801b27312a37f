#pragma once
#include_next <ATen/Dispatch.h>

namespace detail {
template <typename Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) {
  return type.scalarType();
}
}  // namespace detail
