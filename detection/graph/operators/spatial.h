// Helpers for the operators that change the spatial size of a feature map.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/graph/operator_registry.h>
#include <nopad/ops/layers.h>

namespace nopad::detection {

/// Computes an image's output size from its input size.
using OutputSizeFunction = c10::function_ref<Size(Size)>;

/// Reads the `stride`, `padding`, `dilation` and `ceil_mode` of a convolution or pooling `node`.
ops::Window parse_sliding_window(const Node& node, Size kernel_size);

ops::Window parse_pool_params(const Node& node);

/// (left, right, top, bottom), as in F.pad.
using PadSizes = std::array<int64_t, 4>;

/// Returns the `pad` attribute of a "pad" node. A "pad_same" node uses TensorFlow's SAME padding:
/// the minimum for which the following layer has an output size of ceil(size / stride).
PadSizes compute_pad_sizes(const Node& node, Size size);
Size compute_size_after_pad(const Node& node, Size size);
Layout compute_layout_after_pad(const Node& node, const Layout& layout);
/// Returns the value that a padding `node` fills in, or nothing unless its mode is "constant".
std::optional<double> parse_pad_fill_value(const Node& node);

/// A "space_to_depth" or "depth_to_space" node converts between a coarse feature map and a fine one
/// with `block_size` times its resolution. The channels of a coarse pixel are those of a block of
/// fine pixels in row-major order (the DCR mode of ONNX's DepthToSpace).
struct PixelShuffleGeometry {
  explicit PixelShuffleGeometry(const Node& node);

  Size compute_output_size(Size size) const;

  int64_t block_size;
  bool is_depth_to_space;
};

/// Checks the kernel size, stride, dilation and padding of `params` against kMaxKernelSize.
void check_sliding_window_limits(const ops::Window& params);

/// Returns an NCHW shape with the Shape::Type and the batch size of `input`.
Shape make_nchw_shape_like(const Shape& input, int64_t channels, Size size);
/// Returns the output shape of a convolution or pooling layer with `channels` output channels.
Shape infer_sliding_window_output_shape(const Shape& input, int64_t channels,
                                        const ops::Window& params);

/// Calls `function` on an NCHW tensor: once for a dense `input`, or per image for a ragged one.
Value apply_nchw_function(const Value& input, int64_t output_channels,
                          OutputSizeFunction output_size,
                          c10::function_ref<at::Tensor(const at::Tensor&)> function);

/// Applies `output_size` to each image size in `layout`.
Layout map_image_sizes(const Layout& layout, OutputSizeFunction output_size);
/// Multiplies each image's height and width by `factor`.
Layout scale_layout(const Layout& layout, int64_t factor);

/// Views a [C, H, W] `image` as [H / block_size, block_size, block_size, W / block_size, C].
at::Tensor view_as_blocks(const at::Tensor& image, int64_t block_size);

}  // namespace nopad::detection
