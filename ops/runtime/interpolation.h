// The input positions that ATen's `interpolate` reads along one axis, for host and device code.
#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Returns the input index for output `index` in nearest mode, computed in float32 for every dtype.
NOPAD_INLINE int64_t compute_nearest_index(int64_t index, int64_t input_size, int64_t output_size) {
  if (input_size == output_size) return index;
  const float scale = static_cast<float>(input_size) / output_size;
  return math::min(static_cast<int64_t>(index * scale), input_size - 1);
}

/// Returns the input coordinate of the center of output pixel `index`.
template <typename T>
NOPAD_INLINE T compute_source_position(int64_t index, int64_t input_size, int64_t output_size) {
  return static_cast<T>(input_size) / output_size * (index + T{0.5}) - T{0.5};
}

/// The two input indices of a linear interpolation. `fraction` is the weight of `high`.
template <typename T>
struct LinearTaps {
  int64_t low, high;
  T fraction;

  NOPAD_INLINE T lerp(T low_value, T high_value) const {
    return (1 - fraction) * low_value + fraction * high_value;
  }
};

template <typename T>
NOPAD_INLINE LinearTaps<T> compute_linear_taps(int64_t index, int64_t input_size,
                                               int64_t output_size) {
  const T position = math::max<T>(compute_source_position<T>(index, input_size, output_size), 0);
  const int64_t low = math::min(static_cast<int64_t>(position), input_size - 1);
  return {low, math::min(low + 1, input_size - 1), math::min<T>(position - low, 1)};
}

}  // namespace nopad
