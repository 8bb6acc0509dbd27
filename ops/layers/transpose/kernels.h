#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Transposes [matrix_count, row_count, column_count] to [matrix_count, column_count, row_count].
struct TransposeMatrices {
  int64_t matrix_count, row_count, column_count;
  const float* input;
  float* output;
};

}  // namespace nopad
