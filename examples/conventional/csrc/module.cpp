// An extension in the style of torch's tutorial. Nothing here is specific to archfit.
#include <torch/extension.h>

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

void launch_axpy(float a, const float* x, float* y, int64_t size, cudaStream_t stream);
#endif

torch::Tensor axpy(double a, const torch::Tensor& x, const torch::Tensor& y) {
  TORCH_CHECK(x.sizes() == y.sizes() && x.device() == y.device(), "x and y must be alike");
  if (!x.is_cuda() || x.numel() == 0) return a * x + y;
#ifdef WITH_CUDA
  const c10::cuda::CUDAGuard guard(x.device());
  torch::Tensor result = y.clone(at::MemoryFormat::Contiguous);
  launch_axpy(a, x.contiguous().data_ptr<float>(), result.data_ptr<float>(), x.numel(),
              at::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
#else
  TORCH_CHECK(false, "this was built without CUDA");
#endif
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("axpy", &axpy); }
