#pragma once

#include <nopad/ops/layers/conv/packed_conv.h>

namespace nopad {

/// A transposed convolution on the CPU whose weight is packed once. Not differentiable.
///
/// Each kernel position (tap) is a 1x1 convolution, added to a strided view of the output.
/// The taps are added in order, so the result is bitwise invariant to the batch and thread count.
class PackedTransposedConv {
 public:
  /// `weight` is [input channels, output channels / groups, kernel height, kernel width].
  PackedTransposedConv(const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                       const ops::ConvOptions& options);

  /// `output_layout` holds the output sizes, including any output padding.
  ImageBatch operator()(const ImageBatch& input, const Layout& output_layout) const;

 private:
  struct KernelTap {
    Size offset;  // the output position of input pixel (0, 0)
    PackedConv conv;
  };

  Size stride_;
  at::Tensor bias_;
  std::vector<KernelTap> taps_;
};

}  // namespace nopad
