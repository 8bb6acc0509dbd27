#pragma once

#include <nopad/ops/runtime/box.h>

namespace nopad {

template <typename T>
struct DecodeBoxes {
  const T* deltas;             // [output_count, 4]: dx, dy, dw and dh
  const Box<T>* references;    // anchors or proposals
  const int64_t* offsets;      // [images + 1]: segments of `references`
  const int64_t* image_sizes;  // [images, 2]: height and width
  int64_t image_count, boxes_per_reference, output_count;
  T max_log_ratio;  // the upper bound of dw and dh
  Box<T>* output;
  T weights[4]{};  // the divisors of dx, dy, dw and dh
};

}  // namespace nopad
