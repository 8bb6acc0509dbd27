#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {
namespace {

/// Matches conv(x) + y, and an FPN's top-down step: conv(x) + interpolate(y, conv(x).shape[2:]).
Replacement fuse_residual_before_activation(Rewriter& graph, ValueId conv, ValueId residual) {
  const Node& residual_node = graph.node(residual);
  const bool is_resized_to_conv =
      residual_node.op == "interpolate" && graph.use_count(residual) == 1 &&
      residual_node.input(1) == conv && residual_node.get<std::string>("mode") == "nearest" &&
      graph.shape(residual_node.inputs[0]).type == Shape::kRagged;
  const int64_t max_uses =
      is_resized_to_conv ? 2 : 1;  // The `interpolate` reads the convolution's size.
  if (!graph.is_fusable_conv(conv, max_uses) || graph.shape(residual) != graph.shape(conv))
    return {};
  Node fused_conv = graph.node(conv);
  fused_conv.inputs = {fused_conv.inputs[0], fused_conv.inputs[kConvWeight],
                       fused_conv.input(kConvBias),
                       is_resized_to_conv ? residual_node.inputs[0] : residual};
  fused_conv.attributes.update(
      {{"resize_residual", is_resized_to_conv}, {"residual_after_activation", false}});
  return graph.add(std::move(fused_conv));
}

/// Matches activation(conv(x)) + y, as in a YOLO bottleneck.
Replacement fuse_residual_after_activation(Rewriter& graph, ValueId conv, ValueId residual) {
  Node fused_conv = graph.node(conv);
  if (fused_conv.op != "conv2d" || fused_conv.input(kConvResidual) != kNoValue ||
      graph.use_count(conv) > 1 || get_fused_activation(fused_conv) == Activation::kNone ||
      graph.shape(residual) != graph.shape(conv)) {
    return {};
  }
  fused_conv.inputs = {fused_conv.inputs[0], fused_conv.inputs[kConvWeight],
                       fused_conv.input(kConvBias), residual};
  fused_conv.attributes["residual_after_activation"] = true;
  return graph.add(std::move(fused_conv));
}

}  // namespace

/// Fuses a residual addition into the epilogue of a convolution.
Replacement fuse_conv_add(Rewriter& graph, const Node& node) {
  if (!is_add_without_alpha(node)) return {};
  const Replacement fused_conv = match_commutative(graph, node, fuse_residual_before_activation);
  return fused_conv ? fused_conv : match_commutative(graph, node, fuse_residual_after_activation);
}

}  // namespace nopad::detection
