// The coordinate transforms of a YOLO mask: output index -> original image -> letterboxed network
// input -> cell. A cell is one pixel of the mask prototypes.
#pragma once

#include <cmath>

#include <nopad/ops/roi/mask/geometry.h>
#include <nopad/ops/roi/prototypes/kernels.h>

namespace nopad {

/// The transforms along the x or y axis of one mask.
struct MaskAxis {
  float low, high;  // the box's edges, in input coordinates
  float stride;     // input pixels per cell
  int64_t cell_count;
  float offset, scale;  // input coordinate = offset + image coordinate * scale
  MaskCrop crop;
  float grid_start = 0, grid_step = 1;  // the output grid, in image coordinates

  NOPAD_INLINE float to_image_coordinate(int64_t index) const {
    return grid_start + (static_cast<float>(index) + 0.5F) * grid_step;
  }
  NOPAD_INLINE float to_input_coordinate(int64_t index) const {
    return offset + to_image_coordinate(index) * scale;
  }

  /// Returns false if the crop sets the logit of `cell` to 0.
  NOPAD_INLINE bool keeps_cell(int64_t cell) const {
    const float start = static_cast<float>(cell) * stride;
    return crop != MaskCrop::kCell || (start >= low && start < high);
  }

  /// Returns where the mask ends; `direction` is -1 for the low edge and 1 for the high edge. With
  /// kCell, interpolation extends the mask beyond the box, to the center of the first zeroed cell.
  NOPAD_INLINE float get_mask_edge(float box_edge, float direction) const {
    if (crop != MaskCrop::kCell) return box_edge;
    return (ceilf(box_edge / stride) + direction / 2) * stride;
  }

  /// Returns the output indices, in [0, grid_size), whose pixels are between the mask's edges.
  NOPAD_INLINE IndexRange find_mask_range(int64_t grid_size) const {
    const MaskAxis axis = *this;
    const float shift = crop == MaskCrop::kPixelCorner ? 0 : 0.5F;
    const auto count_before = [=](float edge) {
      return partition_point(grid_size, [=](int64_t index) {
        const float pixel = floorf(axis.to_image_coordinate(index)) + shift;
        return !(axis.offset + pixel * axis.scale >= edge);
      });
    };
    const int64_t begin = count_before(get_mask_edge(low, -1));
    return {begin, math::max(begin, count_before(get_mask_edge(high, 1)))};
  }

  NOPAD_INLINE LinearTaps<float> find_taps(float input_coordinate) const {
    const float unclamped = input_coordinate / stride - 0.5F;
    const auto max_position = static_cast<float>(cell_count - 1);
    const float position = unclamped > 0 ? math::min(unclamped, max_position) : 0;
    const auto cell = static_cast<int64_t>(position);
    return {cell, math::min(cell + 1, cell_count - 1), position - static_cast<float>(cell)};
  }

  /// Returns the cells that the pixels between the mask's edges may read.
  NOPAD_INLINE IndexRange find_cell_range() const {
    return {find_taps(get_mask_edge(low, -1) - scale).low,
            find_taps(get_mask_edge(high, 1) + scale).high + 1};
  }

  /// Divides `pixels` into mask_size + 2 steps. The outer two are PastedMask's zero padding.
  NOPAD_INLINE void set_box_grid(IndexRange pixels, int64_t mask_size) {
    grid_step = static_cast<float>(pixels.end - pixels.begin) / static_cast<float>(mask_size + 2);
    grid_start = static_cast<float>(pixels.begin) + grid_step;
  }
};

NOPAD_INLINE float interpolate_logit(const float* logits, int64_t row_stride, LinearTaps<float> y,
                                     LinearTaps<float> x) {
  const float *top = logits + y.low * row_stride, *bottom = logits + y.high * row_stride;
  return y.lerp(x.lerp(top[x.low], top[x.high]), x.lerp(bottom[x.low], bottom[x.high]));
}

NOPAD_INLINE float compute_mask_probability(float logit) { return 1 / (1 + expf(-logit)); }

}  // namespace nopad
