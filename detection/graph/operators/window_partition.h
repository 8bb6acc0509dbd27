#pragma once

#include <nopad/detection/graph/operators/tokens.h>

namespace nopad::detection {

/// The partition of a feature map into attention windows. Swin specifies a `window` size and a
/// cyclic `shift`. A windowed ViT specifies the `count` of windows per axis instead, and starts
/// each window with a class token.
class WindowPartition {
 public:
  explicit WindowPartition(const Node& node);

  Size window_size(Size feature_size) const;
  /// Returns the number of windows along each axis.
  Size count_windows(Size feature_size) const;
  /// Returns the cyclic shift in pixels, which torchvision omits on an axis with one window.
  Size effective_shift(Size feature_size) const;
  /// Returns the number of tokens in all windows, including padding and class tokens.
  int64_t token_count(Size feature_size) const;

  /// Returns each token's pixel index, or the total pixel count for padding and class tokens.
  std::vector<int64_t> compute_pixel_indices(const Layout& feature_layout) const;
  Layout compute_token_layout(const Layout& feature_layout) const;

 private:
  int64_t windows_per_axis_;  // 0 for Swin.
  Size window_size_, shift_;
  bool shift_before_padding_;  // True for timm's Swin, and false for torchvision's.
};

}  // namespace nopad::detection
