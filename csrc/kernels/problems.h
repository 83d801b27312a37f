// The boundary between kernels and their callers: plain C types only, so kernel objects outlive a
// torch upgrade. tuning/problems.py mirrors these structs.
#pragma once

#include <stdint.h>

namespace archfit_ops {

enum class Dtype : int32_t { kFloat32, kFloat16, kBfloat16, kInt8 };

// Images take kIdentity, kRelu and kRelu6; rows take all but kRelu6.
enum class Activation : int32_t { kIdentity, kRelu, kGelu, kGeluTanh, kSilu, kRelu6 };
// kRmsRounded rounds before it multiplies by the weight, and an offset one multiplies by 1 +
// weight.
enum class Norm : int32_t { kNone, kLayer, kRms, kRmsRounded, kRmsOffset, kLayerOffset };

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

// Pitches count 16 bytes. One of 0 repeats the same values, as for a weight or a sample's
// modulation.
struct RowOperand {
  const void* data;  // null if there is none
  uint32_t sample_pitch, row_pitch;
};

// Each row is norm(x + other * gate) * weight + bias. With no norm, it is `leading` and then
// activation(x) * other. Only x is required.
struct FusedRowsProblem {
  RowOperand x, other, gate, weight, bias, leading;
  void* sum;  // a norm's input; may be null
  void* y;    // a norm's rows as they are; may be null
  int8_t* q;  // the rows quantized; may be null
  float* scale;
  int32_t rows, rows_per_sample, columns, leading_columns, rotate;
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

// A BatchNorm in evaluation. There is none if `mean` is null.
struct ChannelNorm {
  const void* mean;
  const void* variance;
  const void* weight;  // may be null, with the bias
  const void* bias;
  float eps;
  Dtype dtype;
};

// What follows a product. The kernels of finished_linear apply the activation and then add the
// residual. Their output is 16-bit, and its rows and the residual's start at multiples of 16 bytes.
//
// An int8 output is activation(norm(y) + residual * residual_scale) / out_scale, rounded. It has
// one row scale, and its residual is int8 and starts at a multiple of 16 bytes.
struct Finish {
  const void* residual;  // like the output; may be null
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
  // The stream's previous kernel is a matmul that shares only inputs with this one, which may
  // therefore run beside it.
  int32_t follows_sibling;
};

// The rows of a are in `groups` runs, each with its own weights: w is [groups, n, k], and the
// column scales and biases are [groups, n]. `boundaries` has the first row of each run but the
// first.
struct GroupedProblem {
  LinearProblem product;
  const int32_t* boundaries;
  int32_t groups;
};

// Sorts the choices, which are [tokens, choices_per_token], by expert and then by token.
// A choice of no valid expert is sorted with the last one's, and its position is -1.
struct SortChoicesProblem {
  const int64_t* choices;
  int32_t* tokens;      // of each sorted row
  int32_t* positions;   // of each choice among the sorted rows
  int32_t* boundaries;  // as in GroupedProblem
  int32_t count, choices_per_token, experts;
};

// y[t] is the sum over j of weights[t][j] * rows[positions[t][j]], less the positions beyond
// `rows`.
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

// activation(norm(x + bias) + residual) of a channels-last image, as float, as int8 or as both.
// The residual is int8 if it has a scale. Images start at multiples of 16 bytes, here and below.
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

// BatchNorm in training takes channels in multiples of this.
constexpr int kBatchNormChannels = 8;
// Its workspace has 4 * channels * (samples + 1) + samples + kBatchNormWorkspace words.
constexpr int64_t kBatchNormWorkspace = 1 << 20;

// `saved` is [2, channels]: the scale of `normalized`, and the weight over the standard deviation.
struct BatchNormProblem {
  const void* x;
  const void* weight;  // may be null, with the bias
  const void* bias;
  void* running_mean;  // may be null, with the variance
  void* running_variance;
  void* y;
  int8_t* normalized;
  float* saved;
  uint8_t* mask;  // if not null, y goes through ReLU, and this gets its bits
  int8_t* q;      // if not null, gets y with a scale for each sample
  float* scale;
  float* workspace;
  int64_t pixels;  // of one sample
  int32_t samples, channels;
  float momentum, eps;
  Dtype dtype, parameter_dtype;
};

// The workspace is that of one sample.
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

// activation(group_norm(x + shift)) of a 16-bit channels-last image, as int8 with a scale for each
// sample. Its channels are a multiple of kBatchNormChannels. For each sample, the workspace has
// 4 * channels * (kGroupNormParts + 1) + 1 words.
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
using GroupedKernel = int(const GroupedProblem*, void* stream);
using ConvKernel = int(const ConvProblem*, void* stream);
using FinishImageKernel = int(const FinishImageProblem*, void* stream);
using MaxPoolKernel = int(const MaxPoolProblem*, void* stream);
using BatchNormKernel = int(const BatchNormProblem*, void* stream);
using BatchNormBackwardKernel = int(const BatchNormBackwardProblem*, void* stream);

extern "C" {
int archfit_ops_dequantize(const DequantizeProblem*, void* stream);
// These two take a scale for each row, no workspace, and at most kMaxRotatedRow columns.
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
