// Explicit im2col, for the convolutions that no implicit GEMM serves.
#include "kernels/launch.cuh"
#include "kernels/numerics.cuh"

namespace archfit_ops {
namespace {

using Piece = Packed<int8_t, kOperandAlignment>;

// Each thread writes 16 bytes of a patch, which it gathers kRun channels at a time.
template <int kRun>
__global__ void unfold(const UnfoldProblem problem, int pieces) {
  const Window height = problem.height, width = problem.width;
  const int pieces_per_patch = problem.pitch / kOperandAlignment;
  for (int64_t i = grid_thread(); i < pieces; i += grid_threads()) {
    const int patch = int(i) / pieces_per_patch;
    const int start = int(i) % pieces_per_patch * kOperandAlignment;
    const int line = patch / width.output, sample = line / height.output;
    const int top = line % height.output * height.stride - height.padding;
    const int left = patch % width.output * width.stride - width.padding;
    const int8_t* image = problem.x + sample * height.input * width.input * problem.channels;

    int channel = start % problem.channels;
    int s = start / problem.channels % width.filter, r = start / problem.channels / width.filter;
    Piece piece{};
    auto* runs = reinterpret_cast<Packed<int8_t, kRun>*>(&piece);
#pragma unroll
    for (int j = 0; j < kOperandAlignment / kRun; ++j) {
      const unsigned h = top + r * height.dilation, w = left + s * width.dilation;
      if (r < height.filter && h < unsigned(height.input) && w < unsigned(width.input)) {
        runs[j] = *reinterpret_cast<const Packed<int8_t, kRun>*>(
            image + (h * width.input + w) * problem.channels + channel);
      }
      if ((channel += kRun) == problem.channels) {
        channel = 0;
        if (++s == width.filter) s = 0, ++r;
      }
    }
    reinterpret_cast<Piece*>(problem.patches)[i] = piece;
  }
}

}  // namespace

int archfit_ops_unfold(const UnfoldProblem* problem, void* stream) {
  const int pieces = problem->batch * problem->height.output * problem->width.output *
                     (problem->pitch / kOperandAlignment);
  const bool vectors =
      problem->channels % kOperandAlignment == 0 && is_aligned(problem->x, kOperandAlignment);
  const auto kernel = vectors ? unfold<kOperandAlignment> : unfold<1>;
  kernel<<<grid_for(pieces, 256), 256, 0, static_cast<cudaStream_t>(stream)>>>(*problem, pieces);
  return cudaGetLastError();
}

}  // namespace archfit_ops
