// Declares the tables that pick a kernel for a shape. templates/dispatch.cpp.j2 defines them.
#pragma once

#include <archfit/dispatch.h>

#include <vector>

#include "kernels/problems.h"

namespace archfit_ops {

using QuantizeDispatch = archfit::Dispatch<QuantizeKernel, 2>;    // rows, columns
using FusedRowsDispatch = archfit::Dispatch<FusedRowsKernel, 2>;  // rows, columns
using ColumnsDispatch = archfit::Dispatch<ColumnsKernel, 2>;      // rows, columns
using LinearDispatch = archfit::Dispatch<LinearKernel, 3>;        // m, n, k
using GroupedDispatch = archfit::Dispatch<GroupedKernel, 4>;      // m, groups, n, k
using ConvDispatch = archfit::Dispatch<ConvKernel, 4>;            // pixels, channels, filters, taps
using MaxPoolDispatch = archfit::Dispatch<MaxPoolKernel, 3>;      // pixels, channels, side
template <class Kernel>
using ImageDispatch = archfit::Dispatch<Kernel, 2>;  // pixels, channels

const QuantizeDispatch& quantize_kernels();
const FusedRowsDispatch& fused_rows_kernels();
const ColumnsDispatch& quantize_columns_kernels();
const LinearDispatch& linear_kernels();
const LinearDispatch& finished_linear_kernels();
const GroupedDispatch& grouped_linear_kernels();
const ConvDispatch& conv_kernels();
const LinearDispatch& static_linear_kernels();
const ConvDispatch& static_conv_kernels();
const ImageDispatch<FinishImageKernel>& finish_image_kernels();
const MaxPoolDispatch& max_pool_kernels();
const ImageDispatch<BatchNormKernel>& batch_norm_kernels();
const ImageDispatch<BatchNormBackwardKernel>& batch_norm_backward_kernels();

struct Family {
  int capability;
  const char* name;
  const int* instruction;  // M, N, K
  const int* tile;
};

std::vector<Family> built_families();
const char* built_targets();

}  // namespace archfit_ops
