#include "softshrink.h"

static Tensor on_cpu(const Tensor& input, double by) {
  Tensor x = dense_floats(input), y = torch::stable::empty_like(x);
  const float* in = x.const_data_ptr<float>();
  float* out = y.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) out[i] = shrink(in[i], by);
  return y;
}

STABLE_TORCH_LIBRARY(softshrink, m) { m.def("softshrink(Tensor x, float by) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(softshrink, CPU, m) { m.impl("softshrink", TORCH_BOX(&on_cpu)); }

EMPTY_MODULE(_cpu)
