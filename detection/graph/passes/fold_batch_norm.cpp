#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

/// Folds a batch norm that uses running statistics into the preceding convolution.
Replacement fold_batch_norm(Rewriter& graph, const Node& node) {
  if (node.op != "batch_norm") return {};
  const ValueId conv = node.inputs[0], bias = node.input(2), running_mean = node.input(3);
  const bool uses_batch_statistics = node.get("uses_input", false);
  if (uses_batch_statistics || !graph.is_fusable_conv(conv)) return {};
  const ValueId scale = graph.add_batch_norm_scale(node);
  const ValueId conv_minus_mean = graph.fold_bias_into_conv(conv, graph.add("neg", {running_mean}));
  const ValueId scaled_conv = graph.fold_scale_into_conv(conv_minus_mean, scale);
  return bias == kNoValue ? scaled_conv : graph.fold_bias_into_conv(scaled_conv, bias);
}

}  // namespace nopad::detection
