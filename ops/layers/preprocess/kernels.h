#pragma once

#include <cstddef>

#include <nopad/ops/runtime/feature_view.h>

namespace nopad {

template <typename Input>
struct ResizedImage {
  const Input* pixels;
  int64_t channel_stride;  // The stride is negative for BGR, and 0 for grayscale.
  Dim2 stride, input_size;
  Dim2 size, origin;  // The resized image's size, and its position in the padded output.
  int64_t output_offset, padded_width;  // Both are in pixels.
};

template <typename T>
struct ChannelNormalization {
  T mean, std, pad_value;
};

/// Resizes each image bilinearly, computes (value - mean) / std, and pads with `pad_value`.
template <typename T, typename Input>
struct ResizeNormalize {
  const ResizedImage<Input>* images;
  const ChannelNormalization<T>* norms;
  int64_t image_count, channels, output_pixels;
  T* output;
};

/// The CPU kernel for some rows of one padded image. See Note [Task kernels].
template <typename T, typename Input>
struct ResizeRows {
  /// The sizes of `tables` and of `scratch`, for rows of `length` resized values.
  NOPAD_INLINE static int64_t count_table_bytes(int64_t length) {
    return round_up(length, 16) * static_cast<int64_t>(2 * sizeof(int64_t) + 3 * sizeof(T));
  }
  NOPAD_INLINE static int64_t count_scratch_bytes(int64_t length) {
    return round_up(length, 16) * static_cast<int64_t>(2 * sizeof(T));
  }

  ResizedImage<Input> image;
  const ChannelNormalization<T>* norms;
  int64_t channels;
  std::byte* tables;  // A call with empty `rows` fills these, for all later calls on the image.
  RowRange rows{};
  FeatureView<T> output{};
  std::byte* scratch = nullptr;
};

}  // namespace nopad
