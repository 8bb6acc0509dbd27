// Pastes a mask head's square output into its box, as torchvision's paste_masks_in_image does: the
// mask gets one pixel of zero padding, and the box grows by the same ratio and is truncated to int.
#pragma once

#include <nopad/ops/runtime/box.h>
#include <nopad/ops/runtime/interpolation.h>

namespace nopad {

/// The half-open range [begin, end).
struct IndexRange {
  int64_t begin, end;

  NOPAD_INLINE IndexRange clamp_to(int64_t low, int64_t high) const {
    return {math::clamp(begin, low, high), math::clamp(end, low, high)};
  }
};

template <typename T>
struct PastedMask {
  const T* values;  // [size, size]
  int64_t size;
  IndexRange rows, columns;  // image pixels, which may be outside the image

  NOPAD_INLINE PastedMask(const T* values, int64_t size, const Box<T>& box)
      : values(values),
        size(size),
        rows(expand_interval(box.y1, box.y2)),
        columns(expand_interval(box.x1, box.x2)) {}

  /// Returns the two padded-mask indices that image `pixel` reads. `range` is `rows` or `columns`.
  NOPAD_INLINE LinearTaps<T> find_taps(IndexRange range, int64_t pixel) const {
    return compute_linear_taps<T>(pixel - range.begin, size + 2, range.end - range.begin);
  }

  NOPAD_INLINE T interpolate(const LinearTaps<T>& y, const LinearTaps<T>& x) const {
    return y.lerp(x.lerp(read_padded(y.low, x.low), read_padded(y.low, x.high)),
                  x.lerp(read_padded(y.high, x.low), read_padded(y.high, x.high)));
  }

 private:
  NOPAD_INLINE T read_padded(int64_t y, int64_t x) const {
    return y >= 1 && x >= 1 && y <= size && x <= size ? values[(y - 1) * size + x - 1] : 0;
  }

  NOPAD_INLINE IndexRange expand_interval(T low, T high) const {
    constexpr T kLimit = 1e15;  // prevents integer overflow
    const T radius = (high - low) * T{0.5} * static_cast<T>(static_cast<double>(size + 2) / size);
    const T center = (high + low) * T{0.5};
    if (!is_finite(radius + center)) return {0, 0};
    const auto first = static_cast<int64_t>(math::clamp<T>(center - radius, -kLimit, kLimit));
    const auto last = static_cast<int64_t>(math::clamp<T>(center + radius, -kLimit, kLimit));
    return {first, math::max(last + 1, first)};
  }
};

}  // namespace nopad
