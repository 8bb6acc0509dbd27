// Bilinear sampling as in `grid_sample` with padding_mode="zeros" and align_corners=False.
// `query_head` is the flat index query * head_count + head.
#pragma once

#include <nopad/ops/roi/deformable/kernels.h>

namespace nopad {

/// The four pixels around a sampling point. Corner k is at `top_left` + (k / 2, k % 2).
template <typename T>
struct BilinearSample {
  Dim2 top_left{0, 0};  // a coordinate is -1 in the zero padding
  T fraction_y = 0, fraction_x = 0;
  bool is_valid;  // false if the point is not finite, or all its corners are out of bounds

  NOPAD_INLINE BilinearSample(const T* location, Dim2 size) {
    const T x = location[0] * size.x - T{0.5}, y = location[1] * size.y - T{0.5};
    is_valid = x >= -1 && y >= -1 && x < size.x && y < size.y;
    if (!is_valid) return;
    top_left = {floor_to_pixel(y), floor_to_pixel(x)};
    fraction_y = y - top_left.y;
    fraction_x = x - top_left.x;
  }

  NOPAD_INLINE static int64_t floor_to_pixel(T position) {
    return position < 0 ? -1 : static_cast<int64_t>(position);
  }

  NOPAD_INLINE bool is_in_bounds(int k, Dim2 size) const {
    const int64_t y = top_left.y + k / 2, x = top_left.x + k % 2;
    return y >= 0 && x >= 0 && y < size.y && x < size.x;
  }
  NOPAD_INLINE int64_t get_row(int k, const ValueLevel& level) const {
    return level.first_row + (top_left.y + k / 2) * level.size.x + top_left.x + k % 2;
  }
  NOPAD_INLINE T get_weight(int k) const {
    return (k / 2 == 1 ? fraction_y : 1 - fraction_y) * (k % 2 == 1 ? fraction_x : 1 - fraction_x);
  }

  /// `dots[k]` is the dot product of corner k's value with grad_output, and `weight` is the point's
  /// attention weight.
  NOPAD_INLINE void write_gradients(const T* dots, T weight, Dim2 size, T* grad_weight,
                                    T* grad_location) const {
    const T top_slope = dots[1] - dots[0], bottom_slope = dots[3] - dots[2];
    const T top = dots[0] + fraction_x * top_slope, bottom = dots[2] + fraction_x * bottom_slope;
    *grad_weight = top + fraction_y * (bottom - top);
    grad_location[0] = weight * size.x * (top_slope + fraction_y * (bottom_slope - top_slope));
    grad_location[1] = weight * size.y * (bottom - top);
  }
};

/// Calls `visit(level, point, sample)` for each point of `query_head`. `point` indexes `weights`.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_point(const DeformableInputs<T>& inputs, int64_t image,
                                 int64_t query_head, const Visit& visit) {
  const int64_t first_point = query_head * inputs.point_count;
  for (int64_t i = 0; i < inputs.level_count; ++i) {
    const ValueLevel level = inputs.levels[image * inputs.level_count + i];
    const int64_t end = first_point + inputs.point_offsets[i + 1];
    for (int64_t point = first_point + inputs.point_offsets[i]; point < end; ++point) {
      visit(level, point, BilinearSample<T>(inputs.locations + 2 * point, level.size));
    }
  }
}

}  // namespace nopad
