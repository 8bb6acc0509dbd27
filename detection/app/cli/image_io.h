// The image callbacks of IoCallbacks, implemented with libvips.
#pragma once

#include <nopad/detection/app/detect_runner.h>

namespace nopad::app {

std::expected<RawImage, std::string> decode_image(const fs::path& file, int64_t channel_count);

std::string encode_jpeg(const at::Tensor& image, const std::vector<BoxLabel>& labels);

}  // namespace nopad::app
