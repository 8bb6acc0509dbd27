// The sampler of ROI pooling, with integer bin edges; see Note [Separable bins] in roi/geometry.h.
#pragma once

#include <nopad/ops/roi/geometry.h>

namespace nopad {

template <typename T>
struct RoiPoolAxis {
  bool is_valid;
  bool is_average;
  int64_t start;
  T bin_size;
  int readable_size;  // only pixels below this index are read

  // The edges are computed in floating point, as in torchvision. For some box sizes, the last bin
  // then reads one pixel past the box, and pretrained weights were trained with that behavior.
  NOPAD_INLINE ClosedRange get_pixel_range(int bin) const {
    const auto begin = static_cast<int64_t>(bin * bin_size);
    const auto end = static_cast<int64_t>(std::ceil((bin + 1) * bin_size));
    return {static_cast<int>(math::clamp<int64_t>(start + begin, 0, readable_size)),
            static_cast<int>(math::clamp<int64_t>(start + end, 0, readable_size)) - 1};
  }

  template <typename Visit>
  NOPAD_INLINE void for_each_weight(int bin, ClosedRange window, const Visit& visit) const {
    const ClosedRange range = get_pixel_range(bin).intersect(window);
    for (int pixel = range.first; pixel <= range.last; ++pixel) visit(pixel, T{1});
  }

  NOPAD_INLINE T get_divisor(int bin) const {
    const ClosedRange range = get_pixel_range(bin);
    return is_average ? math::max(range.last - range.first + 1, 1) : 1;
  }
};

struct RoiPoolSampler {
  template <typename T>
  using Axis = RoiPoolAxis<T>;

  /// Unlike roi_pool, ps_roi_pool averages, treats x2 and y2 as exclusive, and never reads the last
  /// row or column of the feature map.
  bool position_sensitive = false;

  template <typename T>
  NOPAD_INLINE Axis<T> make_axis(T low, T high, T scale, int bin_count, int size) const {
    if (!is_finite(low * scale) || !is_finite(high * scale)) return {false, false, 0, 0, 0};
    const int64_t start = round_to_pixel(low * scale);
    const int64_t length = round_to_pixel(high * scale) - start + (position_sensitive ? 0 : 1);
    const T bin_size = static_cast<T>(math::max<int64_t>(length, 1)) / bin_count;
    return {true, position_sensitive, start, bin_size, position_sensitive ? size - 1 : size};
  }

  /// Rounds half away from zero. The clamp only prevents integer overflow.
  NOPAD_INLINE static int64_t round_to_pixel(double position) {
    return static_cast<int64_t>(round(math::clamp(position, -1e18, 1e18)));
  }
};

/// Writes each bin's maximum to `output` or, if `output` is null, its pixel index to `argmax`.
template <typename T>
struct RoiMaxForward {
  Rois<T> rois;
  T* output;
  Bits<OpMath<T>>* argmax;
};

}  // namespace nopad
