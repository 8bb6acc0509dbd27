// The bilinear sampler of ROI align; see Note [Separable bins] in roi/geometry.h. The arithmetic is
// in torchvision's order, so the same samples are in bounds at the edge of a feature map.
#pragma once

#include <nopad/ops/roi/geometry.h>

namespace nopad {

/// Caps the adaptive sample count, because float32 cannot distinguish more positions in one bin.
inline constexpr int kMaxSamplesPerBin = 1 << 22;

template <typename T>
struct RoiAlignAxis {
  bool is_valid;
  T start, bin_size;  // `bin_size` is negative for an inverted box
  int sample_count;   // per bin
  int feature_size;

  /// Positions ascend with `index`, even in an inverted box.
  NOPAD_INLINE T get_sample_position(int bin, int index) const {
    const int sample = bin_size < 0 ? sample_count - 1 - index : index;
    return start + bin * bin_size + (sample + T{0.5}) * bin_size / sample_count;
  }

  NOPAD_INLINE ClosedRange get_pixel_range(int bin) const {
    if (sample_count == 0) return {};
    const T min_position = get_sample_position(bin, 0);
    const T max_position = get_sample_position(bin, sample_count - 1);
    if (max_position < -1 || min_position > feature_size) return {};
    return {static_cast<int>(math::clamp<T>(min_position, 0, feature_size - 1)),
            static_cast<int>(math::clamp<T>(max_position + 1, 0, feature_size - 1))};
  }

  /// Calls `visit(pixel, weight)` for the bilinear taps of `bin` whose pixels are in `window`.
  template <typename Visit>
  NOPAD_INLINE void for_each_weight(int bin, ClosedRange window, const Visit& visit) const {
    // For a window over the entire axis, these are torchvision's bounds, [-1, feature_size].
    const T min_position = window.first - 1;
    const T max_position = window.last + 1;
    const RoiAlignAxis axis = *this;
    const auto is_below = [=](int i) { return axis.get_sample_position(bin, i) < min_position; };
    const int first_index = sample_count <= 4 ? 0 : partition_point(sample_count, is_below);
    for (int index = first_index; index < sample_count; ++index) {
      const T position = get_sample_position(bin, index);
      if (position < min_position) continue;
      if (position > max_position) break;
      const T clamped_position = math::clamp<T>(position, 0, feature_size - 1);
      const int pixel = static_cast<int>(clamped_position);
      const T fraction = clamped_position - pixel;
      if (window.contains(pixel)) visit(pixel, 1 - fraction);
      if (fraction > 0 && window.contains(pixel + 1)) visit(pixel + 1, fraction);
    }
  }

  /// Samples outside the feature map still count in the mean.
  NOPAD_INLINE T get_divisor(int /*bin*/) const { return math::max(sample_count, 1); }
};

struct RoiAlignSampler {
  template <typename T>
  using Axis = RoiAlignAxis<T>;

  int sampling_ratio;  // samples per bin and axis; 0 means ceil(bin_size)
  bool aligned;        // shifts boxes by half a pixel, and allows a size below one pixel

  template <typename T>
  NOPAD_INLINE Axis<T> make_axis(T low, T high, T scale, int bin_count, int size) const {
    const T shift = aligned ? 0.5 : 0;
    const T start = low * scale - shift;
    const T length = (high * scale - shift) - start;
    if (!is_finite(length)) return {false, 0, 0, 0, size};
    const T bin_size = (aligned ? length : math::max<T>(length, 1)) / bin_count;
    const T adaptive_count = std::ceil(math::clamp<T>(bin_size, 0, kMaxSamplesPerBin));
    return {true, start, bin_size,
            sampling_ratio > 0 ? sampling_ratio : static_cast<int>(adaptive_count), size};
  }
};

}  // namespace nopad
