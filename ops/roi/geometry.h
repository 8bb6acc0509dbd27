// The geometry that the ROI operators share on host and device.
//
// Note [Separable bins]
// Each operator divides a box into bins, and a bin's pixel weights are separable by axis. So an
// operator's geometry is a Sampler, whose `make_axis(low, high, scale, bin_count, size)` returns an
// Axis with these members:
//   is_valid                           false if the box is not finite
//   get_pixel_range(bin)               the pixels that the bin may read
//   for_each_weight(bin, window, f)    calls f(pixel, weight) for the positive weights in `window`,
//                                      in ascending sample order; a pixel may repeat
//   get_divisor(bin)                   the divisor of the bin's weighted sum
// Only pixels inside the feature map are visited, so a huge box costs at most O(H * W).
#pragma once

#include <cmath>

#include <nopad/ops/runtime/box.h>

namespace nopad {

/// The indices from `first` to `last`, inclusive.
struct ClosedRange {
  int first = 0;
  int last = -1;

  NOPAD_INLINE bool empty() const { return last < first; }
  NOPAD_INLINE bool contains(int index) const { return first <= index && index <= last; }
  NOPAD_INLINE ClosedRange intersect(ClosedRange other) const {
    return {math::max(first, other.first), math::min(last, other.last)};
  }
  NOPAD_INLINE ClosedRange merge(ClosedRange other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {math::min(first, other.first), math::max(last, other.last)};
  }
};

/// One image at one pyramid level.
template <typename T>
struct FeatureMap {
  T* data;
  int64_t pixel_stride, channel_stride;
  int64_t pixel_offset;        // the number of pixels in all preceding feature maps
  int64_t box_begin, box_end;  // this image's range in the boxes sorted by image
  int height, width;
  OpMath<T> scale;  // spatial_scale

  NOPAD_INLINE int64_t get_index(int y, int x) const { return int64_t{y} * width + x; }
  NOPAD_INLINE T* get_pixel(int y, int x) const { return data + get_index(y, x) * pixel_stride; }
};

/// Maps larger boxes to coarser levels, by equation 1 of the FPN paper. Level k has stride 2^k.
struct LevelMapper {
  int level_count = 1;
  int min_level = 0;
  int canonical_level = 4;
  double canonical_scale = 224;

  /// Returns the box's level relative to `min_level`, or -1 if its area is negative or NaN.
  template <typename T>
  NOPAD_INLINE int map_to_level(const Box<T>& box) const {
    if (level_count == 1) return 0;
    if (!(box.area() >= 0)) return -1;
    // Computing in double gives the same level on every CPU and GPU, even at a boundary.
    const T ratio = static_cast<T>(sqrt(double{box.area()})) / static_cast<T>(canonical_scale);
    const T level = canonical_level + static_cast<T>(log2(double{ratio})) + static_cast<T>(1e-6);
    const int max_level = min_level + level_count - 1;
    return static_cast<int>(math::clamp<T>(level, min_level, max_level)) - min_level;
  }
};

template <typename Sampler, typename T>
using SamplerAxis = typename Sampler::template Axis<OpMath<T>>;

/// A box projected onto its feature map.
template <typename Axis>
struct Roi {
  int64_t feature_index;  // -1 if the box is invalid and reads nothing
  int64_t output_index;   // the box's index in `boxes` and in the pooled tensor
  Axis y, x;
};

/// The rectangle of a feature map that a box may read.
struct RoiBounds {
  int64_t feature_index;
  ClosedRange y, x;

  NOPAD_INLINE bool overlaps(int64_t other_index, ClosedRange rows, ClosedRange columns) const {
    return feature_index == other_index && !y.intersect(rows).empty() &&
           !x.intersect(columns).empty();
  }
};

/// The boxes and feature maps of one call. The pooled tensor is [boxes, bins_y, bins_x, channels].
template <typename T>
struct Rois {
  const FeatureMap<T>* features;  // ordered by level, then image
  int64_t pixel_count;            // summed over `features`
  int64_t image_count;
  LevelMapper level_mapper;
  const Box<OpMath<T>>* boxes;
  const int64_t* rows;  // the argsort of `boxes` by image; null if they are already sorted
  int64_t box_count;
  int64_t channels;  // of the pooled tensor
  int bins_y, bins_x;
  bool position_sensitive;  // bin b of channel c reads input channel c * bin_count() + b
  bool is_input_aligned;    // whether every level is channels-last and 16-byte aligned

  NOPAD_INLINE int64_t feature_count() const { return image_count * level_mapper.level_count; }
  NOPAD_INLINE int64_t bin_count() const { return int64_t{bins_y} * bins_x; }
  /// The distance between the input channels that consecutive output channels read.
  NOPAD_INLINE int64_t input_channel_step() const { return position_sensitive ? bin_count() : 1; }
  NOPAD_INLINE int64_t input_channels() const { return channels * input_channel_step(); }

  NOPAD_INLINE int64_t get_first_input_channel(int bin_y, int bin_x) const {
    return position_sensitive ? int64_t{bin_y} * bins_x + bin_x : 0;
  }

  NOPAD_INLINE int64_t get_pooled_offset(int64_t output_index, int bin_y, int bin_x) const {
    return ((output_index * bins_y + bin_y) * bins_x + bin_x) * channels;
  }

  /// `box_index` refers to the boxes sorted by image.
  template <typename Sampler>
  NOPAD_INLINE Roi<SamplerAxis<Sampler, T>> project_box(const Sampler& sampler,
                                                        int64_t box_index) const {
    const FeatureMap<T>* level0 = features;
    const int64_t image =
        partition_point(image_count, [=](int64_t i) { return level0[i].box_end <= box_index; });
    const int64_t output_index = rows != nullptr ? rows[box_index] : box_index;
    const Box<OpMath<T>> box = boxes[output_index];
    const int level = level_mapper.map_to_level(box);
    const int64_t feature_index = math::max(level, 0) * image_count + image;
    const FeatureMap<T>& feature = features[feature_index];
    const auto y = sampler.make_axis(box.y1, box.y2, feature.scale, bins_y, feature.height);
    const auto x = sampler.make_axis(box.x1, box.x2, feature.scale, bins_x, feature.width);
    const bool is_valid = level >= 0 && y.is_valid && x.is_valid;
    return {is_valid ? feature_index : -1, output_index, y, x};
  }

  template <typename Axis>
  NOPAD_INLINE RoiBounds compute_bounds(const Roi<Axis>& roi) const {
    RoiBounds bounds{roi.feature_index, {}, {}};
    if (roi.feature_index < 0) return bounds;
    for (int bin = 0; bin < bins_y; ++bin) bounds.y = bounds.y.merge(roi.y.get_pixel_range(bin));
    for (int bin = 0; bin < bins_x; ++bin) bounds.x = bounds.x.merge(roi.x.get_pixel_range(bin));
    return bounds;
  }
};

}  // namespace nopad
