#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

/// Folds conv * scalar, conv * constant[C] or conv + constant[C] into the weight and bias. A
/// depth_to_space, which lower_conv_transpose emits, may come between the two nodes.
Replacement fold_constant(Rewriter& graph, const Node& node) {
  if (node.op != "mul" && !is_add_without_alpha(node)) return {};
  const auto try_fold = [&](Rewriter&, ValueId input, ValueId constant) -> Replacement {
    const bool is_depth_to_space =
        graph.node(input).op == "depth_to_space" && graph.use_count(input) <= 1;
    const ValueId conv = is_depth_to_space ? graph.node(input).inputs[0] : input;
    if (!graph.is_fusable_conv(conv)) return {};
    if (node.op != "mul" || graph.shape(constant) != Shape{Shape::kConstant, {}}) {
      const int64_t channels = graph.shape(input).channels();
      if (graph.shape(constant) != Shape::make_nchw(Shape::kConstant, channels, {1, 1})) return {};
      constant = graph.reshape(constant, {channels});
      const int64_t subpixel_count = graph.shape(conv).channels() / channels;
      if (subpixel_count > 1)
        constant = graph.add("cat", std::vector(subpixel_count, constant), {{"dim", 0}});
    }
    const ValueId folded = node.op == "mul" ? graph.fold_scale_into_conv(conv, constant)
                                            : graph.fold_bias_into_conv(conv, constant);
    if (!is_depth_to_space) return folded;
    return graph.add("depth_to_space", {folded}, graph.node(input).attributes);
  };
  return match_commutative(graph, node, try_fold);
}

}  // namespace nopad::detection
