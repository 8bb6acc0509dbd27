// The rewrite rules, one per file in this directory. Each rule is called for every non-constant
// node, and returns the value that replaces the node, or nullopt if the rule does not match.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/graph/passes/rewriter.h>

namespace nopad::detection {

using Replacement = std::optional<ValueId>;

/// Indices into the inputs of a conv2d node.
inline constexpr size_t kConvWeight = 1, kConvBias = 2, kConvResidual = 3;

Replacement lower_linear(Rewriter& graph, const Node& node);
Replacement lower_conv_transpose(Rewriter& graph, const Node& node);
Replacement fold_batch_norm(Rewriter& graph, const Node& node);
Replacement fold_constant(Rewriter& graph, const Node& node);
Replacement reparameterize_branches(Rewriter& graph, const Node& node);
Replacement fuse_conv_add(Rewriter& graph, const Node& node);
Replacement convolve_before_upsampling(Rewriter& graph, const Node& node);
Replacement fuse_activation(Rewriter& graph, const Node& node);
Replacement simplify_residual_gate(Rewriter& graph, const Node& node);
Replacement eliminate_split_concat(Rewriter& graph, const Node& node);

/// The rules are tried in this order, and only the first one that matches is applied.
inline constexpr std::array kRewriteRules{lower_linear,
                                          lower_conv_transpose,
                                          fold_batch_norm,
                                          fold_constant,
                                          reparameterize_branches,
                                          fuse_conv_add,
                                          convolve_before_upsampling,
                                          fuse_activation,
                                          simplify_residual_gate,
                                          eliminate_split_concat};

inline bool is_add_without_alpha(const Node& node) {
  return node.op == "add" && node.get("alpha", 1.0) == 1;
}

/// Tries `rule` on the two operands of a commutative `node`, in both orders.
inline Replacement match_commutative(
    Rewriter& graph, const Node& node,
    c10::function_ref<Replacement(Rewriter&, ValueId, ValueId)> rule) {
  const Replacement replacement = rule(graph, node.inputs[0], node.inputs[1]);
  return replacement ? replacement : rule(graph, node.inputs[1], node.inputs[0]);
}

}  // namespace nopad::detection
