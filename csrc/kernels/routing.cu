// The kernels around a mixture of experts' grouped matmuls: one sorts the tokens by expert, and one
// sums the experts' results for each token.
#include "kernels/images/thread_layout.cuh"

namespace archfit_ops {
namespace {

constexpr int kSortingWarps = 32, kMixingThreads = 128;

// A stable counting sort. Each block places one expert's choices, and each of its warps scans one
// slice of all the choices. It uses no atomics, so the order is deterministic.
__global__ void __launch_bounds__(32 * kSortingWarps)
    sort_choices(const SortChoicesProblem problem) {
  __shared__ int earlier_of_warp[kSortingWarps], own_of_warp[kSortingWarps];
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int length = divide_up(problem.count, 32 * kSortingWarps) * 32;
  const int first = warp * length, end = min(first + length, problem.count);
  const auto is_valid = [&](int64_t choice) { return 0 <= choice && choice < problem.experts; };
  const auto group_of = [&](int64_t choice) {
    return is_valid(choice) ? int(choice) : problem.experts - 1;
  };

  int earlier = 0, own = 0;
#pragma unroll 8
  for (int i = first + lane; i < end; i += 32) {
    const int group = group_of(problem.choices[i]);
    earlier += group < expert, own += group == expert;
  }
  for (int offset = 16; offset > 0; offset /= 2) {
    earlier += __shfl_xor_sync(~0u, earlier, offset), own += __shfl_xor_sync(~0u, own, offset);
  }
  if (lane == 0) earlier_of_warp[warp] = earlier, own_of_warp[warp] = own;
  __syncthreads();

  int position = 0;
  for (int i = 0; i < kSortingWarps; ++i)
    position += earlier_of_warp[i] + (i < warp ? own_of_warp[i] : 0);
  if (threadIdx.x == 0 && expert > 0) problem.boundaries[expert - 1] = position;
  if (own == 0) return;

  constexpr int kLoads = 8;
  for (int start = first + lane; start - lane < end; start += 32 * kLoads) {
    int64_t choices[kLoads];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) choices[j] = problem.choices[min(start + 32 * j, end - 1)];
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int i = start + 32 * j;
      const bool is_own = i < end && group_of(choices[j]) == expert;
      const uint32_t owners = __ballot_sync(~0u, is_own);
      if (is_own) {
        const int row = position + __popc(owners & ((1u << lane) - 1));
        problem.tokens[row] = i / problem.choices_per_token;
        problem.positions[i] = is_valid(choices[j]) ? row : -1;
      }
      position += __popc(owners);
    }
  }
}

// A thread sums kWidth columns of one token, in the order of its choices.
template <class T, int kWidth>
__global__ void __launch_bounds__(kMixingThreads) mix_rows(const MixRowsProblem problem) {
  using Vector = images::Vector<T, kWidth>;
  constexpr int kLoads = 4;
  const int vectors = problem.columns / kWidth, choices = problem.choices_per_token;
  for (int64_t i = grid_thread(); i < int64_t{problem.tokens} * vectors; i += grid_threads()) {
    const int first = i / vectors * choices, vector = i % vectors;
    float sums[kWidth] = {};
    for (int done = 0; done < choices; done += kLoads) {
      Vector rows[kLoads] = {};
      float weights[kLoads] = {};
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const int row = done + j < choices ? problem.positions[first + done + j] : -1;
        if (row < 0 || row >= problem.row_count) continue;
        rows[j] = Vector::load(problem.rows, int64_t{row} * vectors + vector);
        weights[j] = load_float(problem.weights, problem.weight_dtype, first + done + j);
      }
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        const auto values = rows[j].unpacked();
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          sums[c] = __fadd_rn(sums[c], __fmul_rn(to_float(values.items[c]), weights[j]));
        }
      }
    }
    Packed<T, kWidth> result;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) round_into(result.items[c], sums[c]);
    Vector::of(result).store(problem.y, i);
  }
}

}  // namespace

int archfit_ops_sort_choices(const SortChoicesProblem* problem, void* stream) {
  sort_choices<<<problem->experts, 32 * kSortingWarps, 0, static_cast<cudaStream_t>(stream)>>>(
      *problem);
  return cudaGetLastError();
}

int archfit_ops_mix_rows(const MixRowsProblem* problem, void* stream) {
  return with_dtype(problem->dtype, [&](auto tag) {
    using T = decltype(tag);
    constexpr int kWidth = 16 / sizeof(T);
    const bool is_wide = problem->columns % kWidth == 0 && is_aligned(problem->rows, 16);
    const int64_t vectors = int64_t{problem->tokens} * problem->columns / (is_wide ? kWidth : 1);
    const auto kernel = is_wide ? mix_rows<T, kWidth> : mix_rows<T, 1>;
    kernel<<<grid_for(vectors, kMixingThreads), kMixingThreads, 0,
             static_cast<cudaStream_t>(stream)>>>(*problem);
    return cudaGetLastError();
  });
}

}  // namespace archfit_ops
