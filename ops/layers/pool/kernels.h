#pragma once

#include <nopad/ops/runtime/feature_view.h>

namespace nopad {

/// Max or average pooling of one output row, for inference. Unlike ATen's, it writes no argmax
/// indices. See Note [Task kernels].
template <typename T>
struct PoolRow {
  Dim2 kernel_size, stride, padding;  // `padding` is at the top and left
  bool is_average;                    // The average excludes padding.
  int64_t channels;
  FeatureView<const T> input;
  int64_t input_offset;  // The index of the image's first pixel.
  Dim2 input_size;
  int64_t y, output_width;
  StridedRows<T> output;
};

}  // namespace nopad
