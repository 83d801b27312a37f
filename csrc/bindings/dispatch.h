// The kernels of this build. Defined by templates/dispatch.cpp.j2.
#pragma once

#include <archfit/dispatch.h>

#include <vector>

#include "kernels/problems.h"

namespace archfit_ops {

using QuantizeDispatch = archfit::Dispatch<QuantizeKernel, 2>;    // rows, columns
using FusedRowsDispatch = archfit::Dispatch<FusedRowsKernel, 2>;  // rows, columns
using ColumnsDispatch = archfit::Dispatch<ColumnsKernel, 2>;      // rows, columns
using LinearDispatch = archfit::Dispatch<LinearKernel, 3>;        // m, n, k
using ConvDispatch = archfit::Dispatch<ConvKernel, 4>;            // pixels, channels, filters, taps

const QuantizeDispatch& quantize_kernels();
const FusedRowsDispatch& fused_rows_kernels();
const ColumnsDispatch& quantize_columns_kernels();
const LinearDispatch& linear_kernels();
const LinearDispatch& finished_linear_kernels();
const ConvDispatch& conv_kernels();

struct Family {
  int capability;
  const char* name;
  const int* instruction;  // M, N, K
  const int* tile;
};

std::vector<Family> built_families();
const char* built_targets();

}  // namespace archfit_ops
