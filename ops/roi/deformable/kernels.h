#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// One feature map of `value`. A cell is the square between four pixel centers. With the zero
/// padding, an H x W level has (H + 1) x (W + 1) cells.
struct ValueLevel {
  int64_t first_row;  // the index of the first pixel in `value`
  int64_t first_cell;
  Dim2 size;
};

template <typename T>
struct DeformableInputs {
  const T* value;                // [row_count, head_count, head_dim]
  const T* locations;            // [query_count, head_count, point_count, 2]
  const T* weights;              // [query_count, head_count, point_count]
  const ValueLevel* levels;      // ordered by image, then level; a final sentinel has the totals
  const int64_t* query_offsets;  // [image_count + 1]: segments of the queries
  const int64_t* point_offsets;  // [level_count + 1]: segments of the points
  int64_t image_count, level_count, row_count, cell_count;
  int64_t query_count, head_count, head_dim, point_count;
};

template <typename T>
struct DeformableForward {
  DeformableInputs<T> inputs;
  T* output;
};

template <typename T>
struct DeformableBackward {
  DeformableInputs<T> inputs;
  const T* grad_output;
  T *grad_value, *grad_locations, *grad_weights;
};

}  // namespace nopad
