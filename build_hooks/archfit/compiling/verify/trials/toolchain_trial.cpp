// Uses what ordinary extensions need from the compiler, Python, torch and, on loading, libstdc++.
#include <Python.h>

#include <condition_variable>
#include <exception>
#include <iostream>
#include <mutex>
#include <string>

#if defined(TORCH_TARGET_VERSION)
#include <torch/csrc/stable/tensor.h>
int64_t archfit_trial_tensor(const torch::stable::Tensor& x) { return x.numel(); }
#elif defined(TORCH_EXTENSION_NAME)
#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#ifdef TRIAL_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
bool archfit_trial_stream() { return c10::cuda::getCurrentCUDAStream().query(); }
#endif
at::Tensor archfit_trial_tensor(const at::Tensor& x) { return x.add(x); }
#endif

// In some gcc release, each of these calls raised the libstdc++ version that a binary needs.
std::exception_ptr archfit_trial_library(std::condition_variable& ready,
                                         std::unique_lock<std::mutex>& lock,
                                         std::string& text) noexcept {
  ready.wait(lock);
  std::cout << text.replace(0, 1, text);
  return std::make_exception_ptr(std::bad_array_new_length());
}
