#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {
namespace {

bool is_1x1_conv(const Rewriter& graph, const Node& conv) {
  return graph.shape(conv.inputs[kConvWeight]).spatial_size() == Size{1, 1} &&
         conv.get("groups", 1) == 1 && conv.get("stride", Size{1, 1}) == Size{1, 1} &&
         conv.get("padding", Size{0, 0}) == Size{0, 0};
}

/// Matches nearest-neighbor upsampling by a factor of 2, or to the size of an input of `cat`.
bool is_nearest_upsampling(const Rewriter& graph, ValueId id, const Node& cat) {
  const Node& node = graph.node(id);
  if (node.op != "interpolate" || node.get<std::string>("mode") != "nearest" ||
      graph.shape(node.inputs[0]).type != Shape::kRagged) {
    return false;
  }
  if (node.input(1) != kNoValue) return std::ranges::contains(cat.inputs, node.input(1));
  return !node.attributes.contains("size") &&
         node.get<std::array<double, 2>>("scale_factor") == std::array{2.0, 2.0};
}

}  // namespace

/// Rewrites conv1x1(cat(upsample(x), skip)), as in a YOLO neck, to conv1x1(skip) +
/// upsample(conv1x1(x)), which needs a quarter of the FLOPs for the channels of x. The rule
/// matches at the activation after the convolution, so that any batch norm is already folded.
Replacement convolve_before_upsampling(Rewriter& graph, const Node& node) {
  const std::optional<std::string> activation = get_fusable_activation_name(node);
  if (!activation || !graph.is_fusable_conv(node.inputs[0])) return {};
  Node conv = graph.node(node.inputs[0]);
  const Node cat = graph.node(conv.inputs[0]);
  if (cat.op != "cat" || cat.inputs.size() != 2 || !is_1x1_conv(graph, conv)) return {};
  const size_t upsampled_input_index = is_nearest_upsampling(graph, cat.inputs[0], cat) ? 0 : 1;
  const size_t skip_input_index = 1 - upsampled_input_index;
  if (!is_nearest_upsampling(graph, cat.inputs[upsampled_input_index], cat)) return {};
  const auto slice_weight = [&](size_t index) {
    return graph.add("narrow", {conv.inputs[kConvWeight]},
                     {{"dim", 1},
                      {"start", index == 0 ? 0 : graph.shape(cat.inputs[0]).channels()},
                      {"length", graph.shape(cat.inputs[index]).channels()}});
  };
  const Node upsampling = graph.node(cat.inputs[upsampled_input_index]);
  const ValueId low_resolution_conv =
      graph.add("conv2d", {upsampling.inputs[0], slice_weight(upsampled_input_index)});
  conv.inputs = {cat.inputs[skip_input_index], slice_weight(skip_input_index),
                 conv.input(kConvBias), low_resolution_conv};
  // The epilogue upsamples the residual: to the output size (resize_residual), or by exactly 2.
  conv.attributes.update({{"activation", *activation},
                          {"residual_after_activation", false},
                          {"resize_residual", upsampling.input(1) != kNoValue},
                          {"upsample_residual_2x", upsampling.input(1) == kNoValue}});
  return graph.add(std::move(conv));
}

}  // namespace nopad::detection
