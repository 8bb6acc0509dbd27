// A kernel's view of a channels-last feature map. The map may be a channel slice of a wider one.
#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

template <typename T>
struct FeatureView {
  T* values = nullptr;
  int64_t stride = 0;  // the distance between adjacent pixels, in elements
  /// If positive, `values` is a ring buffer of this many rows of one image, and holds row y at
  /// index y % ring_rows. Otherwise it holds all rows of all images.
  int64_t ring_rows = 0;

  /// Returns row `y` of the image that starts at pixel `image_offset` and is `width` pixels wide.
  NOPAD_INLINE StridedRows<T> get_row(int64_t image_offset, int64_t y, int64_t width) const {
    if (ring_rows == 0) return {values + (image_offset + y * width) * stride, stride};
    return {values + static_cast<uint32_t>(y) % static_cast<uint32_t>(ring_rows) * width * stride,
            stride};
  }

  /// Returns the channels from `first_channel` on. A null map stays null.
  NOPAD_INLINE FeatureView slice_from(int64_t first_channel) const {
    return {values == nullptr ? nullptr : values + first_channel, stride, ring_rows};
  }

  NOPAD_INLINE operator FeatureView<const T>() const { return {values, stride, ring_rows}; }
};

/// The rows [begin, end) of one image.
struct RowRange {
  int64_t begin = 0, end = 0;

  NOPAD_INLINE int64_t size() const { return end - begin; }
};

}  // namespace nopad
