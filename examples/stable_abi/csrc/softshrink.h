// Code shared by the CPU and CUDA modules.
#pragma once

#include <Python.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/macros/Macros.h>
#include <torch/headeronly/util/Exception.h>

using torch::stable::Tensor;

C10_HOST_DEVICE inline float shrink(float x, float by) {
  return x >= -by && x <= by ? 0.0f : x - (x > 0 ? by : -by);
}

inline Tensor dense_floats(const Tensor& x) {
  STD_TORCH_CHECK(x.scalar_type() == torch::headeronly::ScalarType::Float, "x must be float32");
  return torch::stable::contiguous(x);
}

// The modules are empty: importing one registers its operators.
#define EMPTY_MODULE(name)                                          \
  PyMODINIT_FUNC PyInit_##name() {                                  \
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, #name}; \
    return PyModuleDef_Init(&definition);                           \
  }
