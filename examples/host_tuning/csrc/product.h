#pragma once

#include <algorithm>
#include <cstdint>

// Computes c = a * b for square matrices, kBlock terms of each sum at a time.
template <bool kRowsFirst, int kBlock>
void product(const float* a, const float* b, float* __restrict c, int64_t size) {
  std::fill_n(c, size * size, 0.0f);
  for (int64_t first = 0; first < size; first += kBlock) {
    const int64_t last = std::min(first + kBlock, size);
    for (int64_t i = 0; i < size; ++i) {
      const auto add = [&](int64_t j, int64_t k) {
        c[i * size + j] += a[i * size + k] * b[k * size + j];
      };
      if constexpr (kRowsFirst) {
        for (int64_t k = first; k < last; ++k)
          for (int64_t j = 0; j < size; ++j) add(j, k);
      } else {
        for (int64_t j = 0; j < size; ++j)
          for (int64_t k = first; k < last; ++k) add(j, k);
      }
    }
  }
}
