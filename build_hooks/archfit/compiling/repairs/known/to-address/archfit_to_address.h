// Resolves the ambiguity between std::__to_address and cuda::std::__to_address. Both return their
// argument. So do these overloads, which win because they are more specific.
#pragma once

#ifdef __CUDACC__
#define ARCHFIT_ANYWHERE __host__ __device__
#else
#define ARCHFIT_ANYWHERE
#endif

namespace cuda::std {
#if __cplusplus >= 202002L
template <class T>
  requires true
ARCHFIT_ANYWHERE constexpr T* __to_address(T* pointer) noexcept {
  return pointer;
}
#else
template <template <class...> class T, class... Arguments>
ARCHFIT_ANYWHERE constexpr T<Arguments...>* __to_address(T<Arguments...>* pointer) noexcept {
  return pointer;
}
#endif
}  // namespace cuda::std

#undef ARCHFIT_ANYWHERE
