#pragma once
#include <THC/THCGeneral.h>

struct THCThrustAllocator {
  using value_type = char;
  THCThrustAllocator(THCState*) {}
  char* allocate(std::ptrdiff_t bytes) { return static_cast<char*>(archfit_thc::allocate(bytes)); }
  void deallocate(char* pointer, size_t) { THCudaFree(nullptr, pointer); }
};
