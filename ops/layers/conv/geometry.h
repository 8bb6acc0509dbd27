// Argument checks and output sizes of convolutions, and the kernels' per-image tables.
#pragma once

#include <nopad/ops/layers.h>
#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

/// The operations that follow the bias of a convolution.
struct ConvEpilogue {
  std::optional<ImageBatch> residual;
  Activation activation = Activation::kNone;
  /// True for YOLO's x + silu(conv(x)), and false for ResNet's relu(x + conv(x)).
  bool residual_after_activation = false;
};

inline ops::Window make_conv_window(c10::IntArrayRef weight_shape,
                                    const ops::ConvOptions& options) {
  return {{weight_shape[2], weight_shape[3]}, options.stride, options.padding, options.dilation};
}

/// Checks `weight_shape` and `options`, and returns the Layout (image sizes) of the output.
Layout infer_conv_layout(const Layout& input, c10::IntArrayRef weight_shape,
                         const ops::ConvOptions& options);

void check_conv_input(const ImageBatch& input, c10::IntArrayRef weight_shape,
                      const ops::ConvOptions& options, const std::optional<ImageBatch>& residual);

/// Checks that `tensor` has the device and dtype of `weight`, which must be float32 or float64.
void check_matches_weight(const char* name, const at::Tensor& tensor, const at::Tensor& weight);

void check_conv_bias(const std::optional<at::Tensor>& bias, int64_t channels);

/// Returns whether the layer is 1x1 with stride 1, no padding and one group, and so is one matmul.
bool is_pointwise(c10::IntArrayRef weight_shape, const ops::ConvOptions& options);

/// The output pixels that a kernel call writes: `origin + i * stride` along each axis.
struct OutputSubgrid {
  Dim2 origin{0, 0}, stride{1, 1};
};

/// The per-image geometry of a CPU kernel call. It omits the images that have no pixel in
/// `subgrid`.
struct ConvTable {
  ConvTable() = default;
  ConvTable(const ConvShape& shape, const Layout& input, const Layout& output,
            const Layout& residual, const OutputSubgrid& subgrid = {});

  ConvPlan make_plan(const ConvShape& shape) const {
    return {shape, images.data(), std::ssize(images), tile_count};
  }

  std::vector<ConvImage> images;
  int64_t tile_count = 0;
};

}  // namespace nopad
