// The boundary between kernels and their callers: plain C types only, so kernel objects outlive a
// torch upgrade. tuning/problems.py mirrors these structs.
#pragma once

#include <stdint.h>

namespace archfit_ops {

enum class Dtype : int32_t { kFloat32, kFloat16, kBfloat16 };

enum class Activation : int32_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu };
// kRmsRounded rounds before it multiplies by the weight, and kRmsOffset multiplies by 1 + weight.
enum class Norm : int32_t { kNone, kLayer, kRms, kRmsRounded, kRmsOffset };

// Operand rows start at multiples of this many bytes.
constexpr int kOperandAlignment = 16;

// Rows up to this length are quantized by one block each and need no workspace.
constexpr int64_t kMaxShortRow = 32768;
// Longer rows need `rows + kQuantizeWorkspace` words.
constexpr int64_t kQuantizeWorkspace = 4096;

// Leaves the rotating kernels' 32-bit columns room to round up to a block of threads.
constexpr int64_t kMaxRotatedRow = int64_t{1} << 30;

// Per-tensor quantization is the case of one row.
struct QuantizeProblem {
  const void* x;
  int8_t* q;
  float* scale;
  uint32_t* workspace;
  int64_t rows, columns;
  Dtype dtype;
};

// Fused rows are 16-bit, start at multiples of 16 bytes, and have such lengths.
constexpr int kFusedRowMultiple = 32, kMaxFusedRow = 32768;

// Each row is norm(x + other) * weight + bias, or with no norm, activation(x) * other.
struct FusedRowsProblem {
  const void* x;
  const void* other;  // may be null
  const void* weight;
  const void* bias;  // may be null
  void* y;           // a norm's rows as they are; may be null
  int8_t* q;         // the rows quantized; may be null
  float* scale;
  int64_t rows, x_pitch, other_pitch;
  int32_t columns, rotate;
  float eps;
  Norm norm;
  Activation activation;
  Dtype dtype;
};

// q is [columns, rows rounded up to 64]. `columns` is even, and the workspace has a word for each.
struct ColumnsProblem {
  const void* x;
  const float* row_scale;  // if not null, x is int8
  int8_t* q;
  float* scale;
  uint32_t* workspace;
  int32_t rows, columns;
  Dtype dtype;
};

struct DequantizeProblem {
  const int8_t* q;
  const float* scale;
  void* x;
  int64_t rows, columns;
  Dtype dtype;
};

// What follows a product: an activation, then the sum with a matrix like the output.
// Only the kernels of finished_linear read it. Their output is 16-bit, and its rows and the
// residual's start at multiples of 16 bytes.
struct Finish {
  const void* residual;  // may be null
  Activation activation;
};

// out[i][j] = (float(acc[i][j]) * row_scale[i / rows_per_scale]) * column_scale[j * step] + bias[j]
struct Output {
  void* data;
  const float* row_scale;
  const float* column_scale;
  const void* bias;  // may be null
  int32_t rows_per_scale;
  int32_t column_scale_step;  // 0 or 1
  Dtype dtype, bias_dtype;
  Finish finish;
};

// a is [m, k] and w is [n, k].
struct LinearProblem {
  const int8_t* a;
  const int8_t* w;
  Output output;
  int32_t m, n, k;
  // The stream's previous kernel is a matmul that shares only inputs with this one, which may
  // therefore run beside it.
  int32_t follows_sibling;
};

// One spatial dimension of a convolution.
struct Window {
  int32_t input, output, filter, stride, padding, dilation;
};

// x is NHWC, w is KRSC and the output is NPQK.
struct ConvProblem {
  const int8_t* x;
  const int8_t* w;
  Output output;
  int32_t batch, channels, filters;
  Window height, width;
};

// Writes the [N * P * Q, pitch] matrix whose product with the flattened filters is the convolution.
struct UnfoldProblem {
  const int8_t* x;
  int8_t* patches;
  int32_t batch, channels, pitch;
  Window height, width;
};

// Bit i % 8 of mask[i / 8] says whether element i passed.
struct ReluProblem {
  const void* in;
  void* out;
  uint8_t* mask;
  int64_t elements;
  Dtype dtype;
};

// Every kernel enqueues its work on `stream` of the current device and returns a cudaError_t.
using QuantizeKernel = int(const QuantizeProblem*, void* stream);
using FusedRowsKernel = int(const FusedRowsProblem*, void* stream);
using ColumnsKernel = int(const ColumnsProblem*, void* stream);
using LinearKernel = int(const LinearProblem*, void* stream);
using ConvKernel = int(const ConvProblem*, void* stream);

extern "C" {
int archfit_ops_dequantize(const DequantizeProblem*, void* stream);
// These two take a scale for each row, no workspace, and at most kMaxRotatedRow columns.
int archfit_ops_quantize_rotated(const QuantizeProblem*, void* stream);
int archfit_ops_dequantize_rotated(const DequantizeProblem*, void* stream);
int archfit_ops_unfold(const UnfoldProblem*, void* stream);
int archfit_ops_relu(const ReluProblem*, void* stream);
int archfit_ops_relu_backward(const ReluProblem*, void* stream);
}

}  // namespace archfit_ops
