// Allocates and launches on a tensor's GPU and its current stream.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "bindings/dispatch.h"

namespace archfit_ops {

// A device guard that also checks that this build has kernels for the GPU.
class Gpu {
 public:
  explicit Gpu(at::Device device) : device_(device), guard_(device) {
    // An operator may construct several of these, so the last device's capability is cached.
    thread_local int last_index = -1, last_capability = 0;
    const int index = device.index();
    capability_ = last_capability;
    if (index == last_index) return;

    int major, minor;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index));
    capability_ = major * 10 + minor;
    if (quantize_kernels().serves(capability_)) {  // every target has a quantizer
      last_index = index, last_capability = capability_;
      return;
    }

    cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
    TORCH_CHECK(
        false, "archfit-ops was built for ", built_targets(), ", which ", properties.name, " (",
        major, ".", minor,
        ") cannot run. Build it again with the command that this prints:\n"
        "  python -c \"from archfit_ops._archfit import reinstall_command as c; print(c('archs=",
        major, ".", minor, "'))\"");
  }

  int capability() const { return capability_; }

  // Allocates without going through the dispatcher, to save host time.
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype,
                   at::MemoryFormat format = at::MemoryFormat::Contiguous) const {
    return at::detail::empty_cuda(shape, dtype, device_, format);
  }

  // Allocates a channels-last image if it is wanted, and otherwise an empty tensor.
  at::Tensor image_if_wanted(bool wanted, at::IntArrayRef shape, at::ScalarType dtype) const {
    return wanted ? empty(shape, dtype, at::MemoryFormat::ChannelsLast) : empty({0}, dtype);
  }

  template <class Problem>
  void launch(int (*kernel)(const Problem*, void*), const Problem& problem) const {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device_.index());
    C10_CUDA_CHECK(static_cast<cudaError_t>(kernel(&problem, stream)));
  }

 private:
  at::Device device_;
  c10::cuda::CUDAGuard guard_;
  int capability_;
};

}  // namespace archfit_ops
