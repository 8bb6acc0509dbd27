// Normalization and its backward pass each run three kernels: sum over each segment and channel,
// compute affine coefficients from those sums, and apply the coefficients to every element.
// Shapes: S segments (ranges of pixels that share statistics), G groups of channels, C channels.
#pragma once

#include <nopad/ops/layers/segment_reduce/kernels.h>

namespace nopad {

/// Let d = input - its segment's first row, which avoids catastrophic cancellation. The forward
/// pass sums d and d * d, and the backward pass sums `grad_output` and `grad_output` * d.
template <typename T>
struct SumDeviations {
  Chunks chunks;
  const T *input, *grad_output;
  double* sums;  // [chunks, 2, C]
};

/// The [S, C] coefficients of (input - center) * scale + shift + grad_output * grad_scale.
template <typename acc_t>
struct ChannelAffine {
  acc_t *center, *scale, *shift, *grad_scale;
};

template <typename T>
struct NormParams {
  Chunks chunks;
  int64_t group_count;
  const T* input;
  const OpMath<T>* weight;  // or null
  double eps;
  bool is_frozen;   // True in eval mode, where `moments` holds the running statistics.
  double* moments;  // [S, G, 2]: mean and variance
  double* sums;     // [S, 2, C]
  ChannelAffine<OpMath<T>> affine;
};

/// Writes `norm.affine` and, unless `norm.is_frozen`, `norm.moments`.
template <typename T>
struct ComputeNormAffine {
  NormParams<T> norm;
  const OpMath<T>* bias;  // or null
};

/// Writes `norm.affine`, and converts `norm.sums` to each segment's bias and weight gradients.
template <typename T>
struct ComputeNormBackwardAffine {
  NormParams<T> norm;
};

template <typename T>
struct ApplyChannelAffine {
  Chunks chunks;
  ChannelAffine<OpMath<T>> affine;
  const T *input, *grad_output;  // `grad_output` is null in the forward pass.
  T* output;
};

}  // namespace nopad
