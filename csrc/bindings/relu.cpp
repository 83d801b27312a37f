// The operators of a ReLU that saves a bit mask for its backward pass.
#include <torch/library.h>

#include "bindings/checks.h"
#include "bindings/device.h"

namespace archfit_ops {
namespace {

using at::Tensor;

int64_t mask_bytes(const Tensor& tensor) { return (tensor.numel() + 7) / 8; }

Tensor masked_relu(const Gpu& gpu, decltype(archfit_ops_relu) kernel, const Tensor& in,
                   const Tensor& mask) {
  const Dtype dtype = float_dtype(in.scalar_type(), "the input");
  const Tensor dense = in.contiguous();
  Tensor out = gpu.empty(in.sizes(), in.scalar_type());
  if (in.numel() == 0) return out;
  gpu.launch(kernel,
             {dense.const_data_ptr(), out.data_ptr(), mask.data_ptr<uint8_t>(), in.numel(), dtype});
  return out;
}

std::tuple<Tensor, Tensor> relu(const Tensor& x) {
  const Gpu gpu(x.device());
  const Tensor mask = gpu.empty({mask_bytes(x)}, at::kByte);
  return {masked_relu(gpu, archfit_ops_relu, x, mask), mask};
}

Tensor relu_in_place(const Tensor& x) {
  const Dtype dtype = float_dtype(x.scalar_type(), "the input");
  TORCH_CHECK_VALUE(x.is_contiguous(), "x must be contiguous; permute it so, or use relu");
  const Gpu gpu(x.device());
  Tensor mask = gpu.empty({mask_bytes(x)}, at::kByte);
  if (x.numel() == 0) return mask;
  gpu.launch(archfit_ops_relu,
             {x.data_ptr(), x.data_ptr(), mask.data_ptr<uint8_t>(), x.numel(), dtype});
  return mask;
}

Tensor relu_backward(const Tensor& grad, const Tensor& mask) {
  check_device(mask, "mask", grad);
  TORCH_CHECK_VALUE(
      mask.scalar_type() == at::kByte && mask.dim() == 1 && mask.numel() == mask_bytes(grad),
      "mask must be the one that relu returned for a tensor of grad's size");
  return masked_relu(Gpu(grad.device()), archfit_ops_relu_backward, grad, mask.contiguous());
}

}  // namespace

TORCH_LIBRARY_IMPL(archfit_ops, CUDA, m) {
  m.impl("relu", relu);
  m.impl("relu_in_place", relu_in_place);
  m.impl("relu_backward", relu_backward);
}

}  // namespace archfit_ops
