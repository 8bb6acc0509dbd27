// Converts pixel values of more than 8 bits to uint8. docs/images.md has the rules.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace nopad::app {

struct Uint8Image {
  at::Tensor pixels;  // [H, W, C]
  std::vector<std::string> warnings{};
  /// 2^(estimated bit depth) of this image. It is set only for integers of more than 8 bits.
  std::optional<double> estimated_white_level{};
};

/// Scales `values` [H, W, C] to uint8. `white_level` is the integer value that maps to white; it is
/// estimated if unset. Throws c10::ValueError if the scale of `values` cannot be determined.
Uint8Image convert_to_uint8(const at::Tensor& values, std::optional<double> white_level);

}  // namespace nopad::app
