#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

/// Lowers a transposed convolution that upsamples by exactly `stride` to a sub-pixel convolution: a
/// convolution with stride^2 times the output channels, followed by a pixel shuffle.
Replacement lower_conv_transpose(Rewriter& graph, const Node& node) {
  if (node.op != "conv_transpose2d") return {};
  const Shape input_shape = graph.shape(node.inputs[0]), weight_shape = graph.shape(node.inputs[1]);
  const int64_t stride = node.get("stride", Size{1, 1}).height;
  const int64_t out_channels = weight_shape.sizes[1], kernel_size = weight_shape.sizes[2];
  const auto both_axes_equal = [&](const char* name, int64_t expected, int64_t default_value) {
    return node.get(name, Size{default_value, default_value}) == Size{expected, expected};
  };
  const bool upsamples_by_stride =
      kernel_size >= stride && weight_shape.sizes[3] == kernel_size &&
      (kernel_size - stride) % 2 == 0 && both_axes_equal("stride", stride, 1) &&
      both_axes_equal("padding", (kernel_size - stride) / 2, 0) &&
      both_axes_equal("dilation", 1, 1) && both_axes_equal("output_padding", 0, 0);
  if (!upsamples_by_stride || node.get("groups", 1) != 1 || stride > kMaxUpscaleFactor ||
      stride * stride * out_channels > kMaxChannels) {
    return {};
  }
  const ValueId conv_weight = graph.add("subpixel_weight", {node.inputs[1]}, {{"stride", stride}});
  ValueId bias = node.input(2);
  if (bias != kNoValue) bias = graph.add("cat", std::vector(stride * stride, bias), {{"dim", 0}});
  const int64_t padding = graph.shape(conv_weight).sizes[2] / 2;
  ValueId x = graph.add("conv2d", {node.inputs[0], conv_weight, bias},
                        {{"padding", Size{padding, padding}}});
  if (input_shape.type == Shape::kRagged)
    return graph.add("depth_to_space", {x}, {{"block", stride}});
  // depth_to_space needs a ragged input, so shuffle a dense tensor with reshapes and permutes.
  const auto [height, width] = input_shape.spatial_size();
  x = graph.reshape(graph.permute(x, {0, 2, 3, 1}),
                    {-1, height, width, stride, stride * out_channels});
  x = graph.reshape(graph.permute(x, {0, 1, 3, 2, 4}),
                    {-1, stride * height, stride * width, out_channels});
  return graph.permute(x, {0, 3, 1, 2});
}

}  // namespace nopad::detection
