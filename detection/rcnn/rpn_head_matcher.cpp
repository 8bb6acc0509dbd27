#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/rcnn/rpn_head_matcher.h>

namespace nopad::detection {
namespace {

/// The graph values of a convolution's weight and bias.
using ConvParameterIds = std::pair<ValueId, ValueId>;

/// A `padding` of 1 matches a hidden layer, with ReLU, and 0 an output layer, without activation.
/// The inputs of a conv2d node are the features, the weight, the bias and a fused residual.
bool matches_rpn_conv(const Graph& graph, const Node& node, int64_t padding) {
  const auto is_weight_or_absent = [&](ValueId id) {
    return id == kNoValue || graph.nodes[id].op == "weight";
  };
  return node.op == "conv2d" && is_weight_or_absent(node.input(1)) &&
         is_weight_or_absent(node.input(2)) && node.input(3) == kNoValue &&
         get_fused_activation(node) == (padding > 0 ? Activation::kRelu : Activation::kNone) &&
         node.get("padding", Size{0, 0}) == Size{padding, padding} && node.get("groups", 1) == 1 &&
         node.get("stride", Size{1, 1}) == Size{1, 1} &&
         node.get("dilation", Size{1, 1}) == Size{1, 1};
}

/// Returns the layers that compute the outputs of `level`, or an empty vector on a mismatch.
std::vector<ConvParameterIds> match_rpn_level(const Graph& graph, size_t level) {
  const Node& objectness_node = graph.nodes[graph.outputs[level].value];
  const Node& deltas_node = graph.nodes[graph.outputs[graph.outputs.size() / 2 + level].value];
  if (!matches_rpn_conv(graph, objectness_node, 0) || !matches_rpn_conv(graph, deltas_node, 0) ||
      objectness_node.input(0) != deltas_node.input(0)) {
    return {};
  }
  std::vector<ConvParameterIds> layers{{objectness_node.input(1), objectness_node.input(2)},
                                       {deltas_node.input(1), deltas_node.input(2)}};
  const Node* node = &graph.nodes[objectness_node.input(0)];
  for (; matches_rpn_conv(graph, *node, 1); node = &graph.nodes[node->input(0)])
    layers.emplace(layers.begin(), node->input(1), node->input(2));
  if (node->op != "input" || node->get<size_t>("index") != level) return {};
  return layers;
}

}  // namespace

std::optional<std::vector<ConvWeights>> match_standard_rpn_head(
    const Program& head, const std::vector<at::Tensor>& weights) {
  const Graph& graph = head.graph();
  const std::vector<ConvParameterIds> layer_ids = match_rpn_level(graph, 0);
  if (layer_ids.empty()) return {};
  for (size_t level = 1; level < graph.outputs.size() / 2; ++level) {
    if (match_rpn_level(graph, level) != layer_ids) return {};
  }
  const auto get_tensor = [&](ValueId id) {
    const std::vector<std::string>& keys = head.weight_keys();
    return weights.at(std::ranges::find(keys, graph.nodes[id].get<std::string>("key")) -
                      keys.begin());
  };
  std::vector<ConvWeights> layers;
  for (const auto& [weight_id, bias_id] : layer_ids) {
    const at::Tensor weight = get_tensor(weight_id);
    const int64_t kernel_size = layers.size() + 2 < layer_ids.size() ? 3 : 1;
    if (weight.size(2) != kernel_size || weight.size(3) != kernel_size) return {};
    layers.push_back({weight, std::nullopt});
    if (bias_id != kNoValue) layers.back().bias = get_tensor(bias_id);
  }
  return layers;
}

}  // namespace nopad::detection
