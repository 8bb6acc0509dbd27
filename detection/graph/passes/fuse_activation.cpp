#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {
namespace {

/// Fuses `activation` into the convolution that produces `input`. Up to `max_intermediate_nodes`
/// reshape, permute or depth_to_space nodes may come between them, since those commute with an
/// activation.
Replacement fuse_into_producer(Rewriter& graph, const std::string& activation, ValueId input,
                               int max_intermediate_nodes) {
  if (graph.use_count(input) > 1) return {};
  Node producer = graph.node(input);
  if (producer.op == "conv2d" && get_fused_activation(producer) == Activation::kNone &&
      !producer.get("residual_after_activation", false)) {
    producer.attributes["activation"] = activation;
    return graph.add(std::move(producer));
  }
  const bool is_data_movement =
      producer.op == "reshape" || producer.op == "permute" || producer.op == "depth_to_space";
  if (!is_data_movement || max_intermediate_nodes == 0) return {};
  const Replacement fused =
      fuse_into_producer(graph, activation, producer.inputs[0], max_intermediate_nodes - 1);
  if (!fused) return {};
  producer.inputs[0] = *fused;
  return graph.add(std::move(producer));
}

}  // namespace

/// Fuses an activation into the epilogue of the preceding convolution.
Replacement fuse_activation(Rewriter& graph, const Node& node) {
  constexpr int kMaxIntermediateNodes = 8;
  const std::optional<std::string> activation = get_fusable_activation_name(node);
  if (!activation) return {};
  return fuse_into_producer(graph, *activation, node.inputs[0], kMaxIntermediateNodes);
}

}  // namespace nopad::detection
