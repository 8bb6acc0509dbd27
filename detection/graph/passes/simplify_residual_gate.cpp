#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

/// Rewrites x + x * gate to x * (gate + 1), which reads the feature map x only once. `gate` is a
/// small dense tensor, such as squeeze-and-excitation's [N, C, 1, 1].
Replacement simplify_residual_gate(Rewriter& graph, const Node& node) {
  if (!is_add_without_alpha(node)) return {};
  return match_commutative(
      graph, node, [&](Rewriter&, ValueId x, ValueId x_times_gate) -> Replacement {
        const Node& mul_node = graph.node(x_times_gate);
        if (mul_node.op != "mul" || graph.use_count(x_times_gate) > 1 ||
            !std::ranges::contains(mul_node.inputs, x))
          return {};
        const ValueId gate = mul_node.inputs[0] == x ? mul_node.inputs[1] : mul_node.inputs[0];
        if (graph.shape(x).type != Shape::kRagged || graph.shape(gate).type != Shape::kDense)
          return {};
        const ValueId scalar_one = graph.add("number", {}, {{"value", 1}});
        return graph.add("mul", {x, graph.add("add", {gate, scalar_one})});
      });
}

}  // namespace nopad::detection
