#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// One term of a 1-D filter: an input row or column, and its weight.
template <typename T>
struct Tap {
  std::make_signed_t<Bits<T>> input_index;
  T weight;
};

struct ResampledImage {
  int64_t input_offset, output_offset;
  int64_t input_width, output_width;
  Dim2 first_tap_list;  // Output row y uses tap list `.y + y`, and column x uses `.x + x`.
};

/// A separable filter. Each output row and each output column has a list of taps.
template <typename T>
struct Resample {
  const ResampledImage* images;
  const int64_t* tap_offsets;  // List i has the taps in [tap_offsets[i], tap_offsets[i + 1]).
  const Tap<OpMath<T>>* taps;
  int64_t image_count, channels, output_pixels;
  const T* input;
  T* output;
};

}  // namespace nopad
