// Picks a tuned kernel at run time: first the GPU's table, then the row nearest to the shape.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace archfit {

template <class Function, int kDimensions>
class Dispatch {
 public:
  using Shape = std::array<int64_t, kDimensions>;

  struct Row {
    Row(const Shape& shape, Function* kernel, const char* params)
        : position(logarithms(shape)), kernel(kernel), params(params) {}

    std::array<float, kDimensions> position;
    Function* kernel;
    const char* params;
  };

  struct Table {
    int capability;       // 90 for 9.0; 0 on the host
    int last_capability;  // the newest GPU that can run its kernels
    std::vector<Row> rows;
    std::vector<int> skipped = {};  // GPUs in its range that cannot run them, such as Tegra
    int first_capability = capability;

    bool serves(int gpu) const {
      return first_capability <= gpu && gpu <= last_capability &&
             std::find(skipped.begin(), skipped.end(), gpu) == skipped.end();
    }

    // Returns the nearest row on a log scale, where 32 is as far from 64 as 4096 is from 8192.
    const Row& nearest(const Shape& shape) const {
      const auto wanted = logarithms(shape);
      const Row* best = nullptr;
      float least = INFINITY;
      for (const Row& row : rows) {
        float distance = 0;
        for (int i = 0; i < kDimensions; ++i) {
          distance += (row.position[i] - wanted[i]) * (row.position[i] - wanted[i]);
        }
        if (distance < least) least = distance, best = &row;
      }
      return *best;
    }
  };

  explicit Dispatch(std::initializer_list<Table> tables) : tables_(tables) {}

  bool serves(int capability) const {
    return std::any_of(tables_.begin(), tables_.end(),
                       [&](const Table& table) { return table.serves(capability); });
  }

  // Returns the row for this shape and GPU, or null if the GPU can run none of the kernels.
  const Row* find(const Shape& shape, int capability = 0) const {
    const Table* best = nullptr;
    for (const Table& table : tables_) {
      if (table.serves(capability) && (!best || table.capability > best->capability)) best = &table;
    }
    return best ? &best->nearest(shape) : nullptr;
  }

  const std::vector<Table>& tables() const { return tables_; }

 private:
  static std::array<float, kDimensions> logarithms(const Shape& shape) {
    std::array<float, kDimensions> result;
    for (int i = 0; i < kDimensions; ++i) result[i] = std::log2(std::max<float>(shape[i], 1));
    return result;
  }

  std::vector<Table> tables_;
};

}  // namespace archfit
