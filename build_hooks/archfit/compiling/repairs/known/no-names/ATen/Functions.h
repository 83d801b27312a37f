// Restores the factories that took dimension names. With nullopt for the names, each behaved like
// its overload without that argument.
#pragma once
#include_next <ATen/Functions.h>

#define ARCHFIT_OPTIONS                                                                        \
  std::optional<ScalarType> dtype, std::optional<Layout> layout, std::optional<Device> device, \
      std::optional<bool> pinned
#define ARCHFIT_FACTORY(NAME)                                                   \
  inline Tensor NAME(IntArrayRef size, std::nullopt_t, TensorOptions options) { \
    return NAME(size, options);                                                 \
  }                                                                             \
  inline Tensor NAME(IntArrayRef size, std::nullopt_t, ARCHFIT_OPTIONS) {       \
    return NAME(size, dtype, layout, device, pinned);                           \
  }

namespace at {
ARCHFIT_FACTORY(zeros)
ARCHFIT_FACTORY(ones)

inline Tensor full(IntArrayRef size, const Scalar& value, std::nullopt_t, TensorOptions options) {
  return full(size, value, options);
}

inline Tensor full(IntArrayRef size, const Scalar& value, std::nullopt_t, ARCHFIT_OPTIONS) {
  return full(size, value, dtype, layout, device, pinned);
}
}  // namespace at

#undef ARCHFIT_FACTORY
#undef ARCHFIT_OPTIONS
