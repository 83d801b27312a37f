#pragma once
#include_next <THC/THCDeviceUtils.cuh>
#include <c10/macros/Macros.h>

template <typename T>
C10_HOST_DEVICE inline T THCCeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
C10_HOST_DEVICE inline T THCRoundUp(T a, T b) {
  return THCCeilDiv(a, b) * b;
}
