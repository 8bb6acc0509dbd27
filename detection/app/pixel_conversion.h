// Converts a decoder's output to the model's uint8 input. `nopad detect` and nopad-detect use
// different decoders, and share these rules, which docs/images.md describes.
#pragma once

#include <nopad/detection/app/bit_depth.h>

namespace nopad::app {

/// Throws c10::ValueError if the image that a file's header describes is too large to decode.
void check_image_size(int64_t height, int64_t width, int64_t bytes_per_pixel);

/// Returns the TIFF page index of each channel, or an empty vector unless `page_count` equals
/// `channel_count` and is not 1 or 3. The caller checks that the pages are grayscale and of equal
/// size. Four pages are in OpenCV's BGRA order.
std::vector<int64_t> get_channel_page_indices(int64_t page_count, int64_t channel_count);

/// An image as its file stores it.
struct RawImage {
  at::Tensor values;  // [H, W, C] of any dtype; gray or color channels come before any others
  bool is_cmyk = false;
  int64_t orientation = 1;  // EXIF's, from 1 to 8; any other value is ignored
  int64_t page_count = 1;
};

/// Returns `image` as contiguous uint8 [H, W, channel_count], with its EXIF orientation applied.
/// See `convert_to_uint8` for `white_level`. Throws c10::ValueError if conversion is impossible.
Uint8Image convert_image(const RawImage& image, int64_t channel_count,
                         std::optional<double> white_level);

/// Converts contiguous uint8 `pixels` [H, W, C] to [H, W, channel_count]. Drops extra channels.
at::Tensor convert_channels(const at::Tensor& pixels, int64_t channel_count);

}  // namespace nopad::app
