#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Layer normalization for inference, which does not store the mean and variance. See Note [Task
/// kernels].
struct LayerNormRows {
  int64_t row_count, channels;
  StridedRows<const float> input;
  const float *weight, *bias;
  float eps;
  StridedRows<float> output;
};

}  // namespace nopad
