#pragma once

#include <nopad/detection/detector.h>
#include <nopad/ops/pipeline.h>

namespace nopad::detection {

/// Wraps `view` as the input of a model with `channel_count` channels. The pixels are copied only
/// to convert color to grayscale, or BGRA to RGBA.
ops::SourceImage make_source_image(const PixelView& view, int64_t channel_count);

/// `image` is contiguous uint8 [H, W, C]: grayscale, RGB, RGBA, or any other number of channels.
PixelView make_pixel_view(const at::Tensor& image);

}  // namespace nopad::detection
