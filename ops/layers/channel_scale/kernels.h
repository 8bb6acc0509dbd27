// Per-image channel scaling, as in squeeze-and-excitation. A row is a pixel, a segment is an image.
#pragma once

#include <nopad/ops/layers/segment_reduce/kernels.h>

namespace nopad {

template <typename T>
struct ScaleRows {
  Chunks chunks;
  const T* input;
  const T* scales;  // [segments, channels]
  T* output;
};

/// Sums `input * other` over each chunk of rows, for the gradient of `scales`.
template <typename T>
struct SumChunkProducts {
  Chunks chunks;
  const T *input, *other;
  double* sums;  // [chunks, channels]
};

}  // namespace nopad
