// Loads and stores the chunks of a row that the Hadamard rotation kernels work on.
#pragma once

#include <type_traits>

#include "kernels/hadamard.cuh"

namespace archfit_ops::hadamard {

// Loads kItems values from `column` on, with zeros past `end`. A chunk of two is loaded one value
// at a time, so it may be misaligned or cross `end`.
template <int kItems, class T>
__device__ Packed<T, kItems> load(const T* row, int column, int end) {
  Packed<T, kItems> loaded{};
  if constexpr (kItems > 2) {
    if (column < end) loaded = *reinterpret_cast<const Packed<T, kItems>*>(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (column + i < end) loaded.items[i] = row[column + i];
    }
  }
  return loaded;
}

template <int kItems, class T>
__device__ void store(T* row, int column, int end, const Packed<T, kItems>& chunk) {
  if constexpr (kItems > 2) {
    if (column < end) *reinterpret_cast<Packed<T, kItems>*>(row + column) = chunk;
  } else {
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (column + i < end) row[column + i] = chunk.items[i];
    }
  }
}

// A chunk of the input before its conversion to float. It is kept as 32-bit words, or the compiler
// would give each 16-bit value a register of its own.
template <class T, int kItems>
class RawChunk {
 public:
  // Loads the chunk. Past `end`, a vectorised load leaves the previous contents, initially zeros.
  __device__ void read(const T* row, int column, int end) {
    if constexpr (kItems > 2) {
      if (column < end) words_ = *reinterpret_cast<const Words*>(row + column);
    } else {
      const auto items = load<kItems>(row, column, end);
      memcpy(&words_, &items, sizeof words_);
    }
  }

  __device__ Chunk<kItems> widen() const {
    Chunk<kItems> chunk;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t word = words_.items[i * sizeof(T) / 4];
      float& value = chunk.values.items[i];
      if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        value = __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
      } else if constexpr (std::is_same_v<T, __half>) {
        value = to_float(__ushort_as_half(i % 2 ? word >> 16 : word));
      } else {
        value = __uint_as_float(word);
      }
    }
    return chunk;
  }

 private:
  using Words = Packed<uint32_t, kItems * sizeof(T) / 4>;

  Words words_{};
};

}  // namespace archfit_ops::hadamard
