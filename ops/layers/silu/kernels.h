#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Computes SiLU or, if `grad_output.values` is not null, its backward pass.
struct SiluRows {
  int64_t row_count, channels;
  StridedRows<const float> input, grad_output;
  StridedRows<float> output;
};

}  // namespace nopad
