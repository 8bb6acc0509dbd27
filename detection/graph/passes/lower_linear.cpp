#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

/// Lowers a linear layer to a 1x1 convolution, to reuse the convolution's kernels and fusions.
Replacement lower_linear(Rewriter& graph, const Node& node) {
  if (node.op != "linear") return {};
  ValueId input = node.inputs[0], weight = node.inputs[1];
  const int64_t out_features = graph.shape(weight).sizes[0];
  const int64_t in_features = graph.shape(weight).sizes[1];
  const auto add_conv = [&](ValueId conv_input) {
    const ValueId conv_weight = graph.reshape(weight, {out_features, in_features, 1, 1});
    return graph.add("conv2d", {conv_input, conv_weight, node.input(2)}, {{"is_linear", true}});
  };
  if (graph.shape(input).type == Shape::kRagged) return add_conv(input);
  if (graph.shape(input).rank() != 2) return {};
  const ValueId input_before_flatten =
      graph.node(input).op == "reshape" ? graph.node(input).inputs[0] : kNoValue;
  if (const Shape shape = graph.shape(input_before_flatten);
      shape.rank() == 4 && shape.spatial_size() != Size{1, 1}) {
    // torch flattens in CHW order but activations are channels-last, so permute the weight to HWC.
    weight =
        graph.reshape(weight, {out_features, shape.channels(), in_features / shape.channels()});
    weight = graph.permute(weight, {0, 2, 1});
    input = graph.permute(input_before_flatten, {0, 2, 3, 1});
  }
  return graph.reshape(add_conv(graph.reshape(input, {-1, in_features, 1, 1})), {-1, out_features});
}

}  // namespace nopad::detection
