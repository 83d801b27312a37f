// The interface between the kernels and their callers. It has plain C types only, so a torch
// upgrade does not recompile the kernels. tuning/problems.py mirrors these structs in ctypes.
#pragma once

#include <stdint.h>

namespace archfit_ops {

enum class Dtype : int32_t { kFloat32, kFloat16, kBfloat16, kInt8 };

// The image kernels support kIdentity, kRelu and kRelu6. The row kernels support all but kRelu6.
enum class Activation : int32_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu, kRelu6 };
// kRmsRounded rounds to 16 bits before it multiplies by the weight. kRmsOffset and kLayerOffset
// multiply by (1 + weight).
enum class Norm : int32_t { kNone, kLayer, kRms, kRmsRounded, kRmsOffset, kLayerOffset };

// Each row of a matmul operand starts at a multiple of this many bytes.
constexpr int kOperandAlignment = 16;

// Rows up to this length are quantized by one block each and need no workspace.
constexpr int64_t kMaxShortRow = 32768;
// Longer rows need a workspace of `rows + kQuantizeWorkspace` 32-bit words.
constexpr int64_t kQuantizeWorkspace = 4096;

// The rotating kernels index columns in 32 bits. This limit leaves them room to round the length up
// to a whole thread block.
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

// The fused row kernel takes rows of 16-bit values that are 16-byte aligned. Their length is a
// multiple of kFusedRowMultiple, up to kMaxFusedRow.
constexpr int kFusedRowMultiple = 32, kMaxFusedRow = 32768;

// Pitches are in units of 16 bytes. A pitch of 0 broadcasts, as a weight does over all rows, or a
// modulation vector over the rows of its sample.
struct RowOperand {
  const void* data;  // null if there is none
  uint32_t sample_pitch, row_pitch;
};

// Each result row is norm(x + other * gate) * weight + bias. With Norm::kNone, it is `leading`
// concatenated with activation(x) * other. Only x is required.
struct FusedRowsProblem {
  RowOperand x, other, gate, weight, bias, leading;
  void* sum;  // receives the norm's input; may be null
  void* y;    // receives the norm's 16-bit result; may be null
  int8_t* q;  // receives the quantized result; may be null
  float* scale;
  int32_t rows, rows_per_sample, columns, leading_columns, rotate;
  float eps;
  Norm norm;
  Activation activation;
  Dtype dtype;
};

// Rotates and quantizes each column of x, and writes it as a row of q, which is [columns, rows
// rounded up to 64]. `columns` must be even, and the workspace has one word for each column.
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

// The parameters of a BatchNorm in evaluation mode. A null `mean` means that there is no norm.
struct ChannelNorm {
  const void* mean;
  const void* variance;
  const void* weight;  // weight and bias are both null, or neither is
  const void* bias;
  float eps;
  Dtype dtype;
};

// The operations that an epilogue fuses after scaling, which the kernels call its "finish".
//
// finished_linear applies the activation and then adds the residual. Its output is 16-bit, and the
// rows of both output and residual are 16-byte aligned.
//
// An int8 output is activation(norm(y) + residual * residual_scale) / out_scale, rounded. All its
// rows share one row scale, and its residual is int8 and 16-byte aligned.
struct Finish {
  const void* residual;  // has the output's shape; may be null
  const float* residual_scale;
  const float* out_scale;
  ChannelNorm norm;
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
  // Nonzero if the stream's previous kernel is a "sibling": a matmul that shares only inputs with
  // this one, as the q, k and v projections do. The two may then run at the same time.
  int32_t follows_sibling;
};

// A grouped GEMM. The rows of `a` form `groups` consecutive groups, each with its own weights: w is
// [groups, n, k], and the column scales and biases are [groups, n]. `boundaries` holds the first
// row of every group except group 0.
struct GroupedProblem {
  LinearProblem product;
  const int32_t* boundaries;
  int32_t groups;
};

// Sorts the router's choices, which are [tokens, choices_per_token], by expert and then by token.
// An out-of-range choice is sorted with the last expert's choices, and its position is -1.
struct SortChoicesProblem {
  const int64_t* choices;
  int32_t* tokens;      // the token of each sorted row
  int32_t* positions;   // the sorted row of each choice
  int32_t* boundaries;  // as in GroupedProblem
  int32_t count, choices_per_token, experts;
};

// y[t] is the sum over j of weights[t][j] * rows[positions[t][j]]. Positions that lie outside
// `rows` are skipped.
struct MixRowsProblem {
  const void* rows;
  const int32_t* positions;
  const void* weights;
  void* y;
  int32_t row_count, tokens, choices_per_token, columns;
  Dtype dtype, weight_dtype;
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

// Computes activation(norm(x + bias) + residual) on a channels-last image, and writes it as float,
// as int8 or as both. The residual is int8 if it has a scale. Every image in this and the following
// problems is 16-byte aligned.
struct FinishImageProblem {
  const void* x;
  const void* bias;  // may be null
  void* y;           // may be null
  int8_t* q;         // may be null
  Finish finish;
  int64_t pixels;
  int32_t channels;
  Dtype dtype, bias_dtype;
};

struct MaxPoolProblem {
  const void* x;
  void* y;
  int64_t batch;
  int32_t channels;
  Window height, width;
  Dtype dtype;
};

// BatchNorm in training needs the channel count to be a multiple of this.
constexpr int kBatchNormChannels = 8;
// The workspace has 4 * channels * (samples + 1) + samples + kBatchNormWorkspace words.
constexpr int64_t kBatchNormWorkspace = 1 << 20;

// `saved` is [2, channels]: the scale of `normalized`, and the weight over the standard deviation.
struct BatchNormProblem {
  const void* x;
  const void* weight;  // weight and bias are both null, or neither is
  const void* bias;
  void* running_mean;  // both running statistics are null, or neither is
  void* running_variance;
  void* y;
  int8_t* normalized;
  float* saved;
  uint8_t* mask;  // if not null, y goes through ReLU, and this receives ReLU's bit mask
  int8_t* q;      // if not null, receives y quantized with a scale for each sample
  float* scale;
  float* workspace;
  int64_t pixels;  // of one sample
  int32_t samples, channels;
  float momentum, eps;
  Dtype dtype, parameter_dtype;
};

// The workspace has the size of the forward pass's with samples = 1.
struct BatchNormBackwardProblem {
  const void* grad;
  const int8_t* normalized;
  const float* saved;
  const uint8_t* mask;  // may be null
  void* grad_x;         // may be null
  void* grad_weight;
  void* grad_bias;
  float* workspace;
  int64_t pixels;
  int32_t channels;
  Dtype dtype, parameter_dtype;
};

// Computes activation(group_norm(x + shift)) on a 16-bit channels-last image, and writes it as int8
// with a scale for each sample. The channel count is a multiple of kBatchNormChannels. For each
// sample, the workspace has 4 * channels * (kGroupNormParts + 1) + 1 words.
constexpr int kGroupNormParts = 128;
struct GroupNormProblem {
  const void* x;
  const void* shift;   // [samples, channels]; may be null
  const void* weight;  // may be null
  const void* bias;    // may be null
  int8_t* q;
  float* scale;
  float* workspace;
  int64_t pixels;  // of one sample
  int32_t samples, channels, groups;
  float eps;
  Activation activation;  // kIdentity, kRelu or kSilu
  Dtype dtype;
};

// Bit i % 8 of mask[i / 8] is set if ReLU let element i through.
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
using GroupedKernel = int(const GroupedProblem*, void* stream);
using ConvKernel = int(const ConvProblem*, void* stream);
using FinishImageKernel = int(const FinishImageProblem*, void* stream);
using MaxPoolKernel = int(const MaxPoolProblem*, void* stream);
using BatchNormKernel = int(const BatchNormProblem*, void* stream);
using BatchNormBackwardKernel = int(const BatchNormBackwardProblem*, void* stream);

extern "C" {
int archfit_ops_dequantize(const DequantizeProblem*, void* stream);
// The two rotated kernels use a scale for each row, no workspace, and up to kMaxRotatedRow columns.
int archfit_ops_quantize_rotated(const QuantizeProblem*, void* stream);
int archfit_ops_dequantize_rotated(const DequantizeProblem*, void* stream);
int archfit_ops_sort_choices(const SortChoicesProblem*, void* stream);
int archfit_ops_mix_rows(const MixRowsProblem*, void* stream);
int archfit_ops_group_norm(const GroupNormProblem*, void* stream);
int archfit_ops_unfold(const UnfoldProblem*, void* stream);
int archfit_ops_relu(const ReluProblem*, void* stream);
int archfit_ops_relu_backward(const ReluProblem*, void* stream);
}

}  // namespace archfit_ops
