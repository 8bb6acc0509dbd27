#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {
namespace {

/// Expresses `branch` as a convolution, if it is a convolution or an inference-mode batch norm with
/// the same input as `conv`.
std::optional<Node> convert_branch_to_conv(Rewriter& graph, const Node& conv, ValueId branch) {
  Node node = graph.node(branch);
  if (node.input(0) != conv.inputs[0] || graph.use_count(branch) > 1) return {};
  if (graph.is_fusable_conv(branch)) return node;
  // "uses_input" means that the norm uses batch statistics instead of running statistics.
  if (node.op != "batch_norm" || node.get("uses_input", false)) return {};
  const nlohmann::json attributes{{"groups", conv.get<int64_t>("groups", 1)}};
  const ValueId scale = graph.add_batch_norm_scale(node), running_mean = node.input(3);
  ValueId bias = graph.add("neg", {graph.add("mul", {running_mean, scale})});
  const ValueId norm_bias = node.input(2);
  if (norm_bias != kNoValue) bias = graph.add("add", {bias, norm_bias});
  const ValueId weight = graph.add("diagonal_weight", {scale}, attributes);
  return Node{"conv2d", {node.inputs[0], weight, bias}, attributes};
}

Replacement merge_branch_into_conv(Rewriter& graph, ValueId conv, ValueId branch) {
  if (!graph.is_fusable_conv(conv) || conv == branch || graph.shape(branch) != graph.shape(conv))
    return {};
  Node large_conv = graph.node(conv);
  const std::optional<Node> small_conv = convert_branch_to_conv(graph, large_conv, branch);
  if (!small_conv) return {};
  const Size large_kernel_size = graph.shape(large_conv.inputs[kConvWeight]).spatial_size();
  const Size small_kernel_size = graph.shape(small_conv->inputs[kConvWeight]).spatial_size();
  const Size kernel_padding{(large_kernel_size.height - small_kernel_size.height) / 2,
                            (large_kernel_size.width - small_kernel_size.width) / 2};
  const auto has_same_attribute = [&](const char* name, auto default_value) {
    return large_conv.get(name, default_value) == small_conv->get(name, default_value);
  };
  const auto are_centers_aligned = [&](int64_t Size::* axis) {
    return kernel_padding.*axis >= 0 &&
           large_kernel_size.*axis == small_kernel_size.*axis + 2 * kernel_padding.*axis &&
           (small_kernel_size.*axis == 1 || has_same_attribute("dilation", Size{1, 1})) &&
           large_conv.get("padding", Size{0, 0}).*axis -
                   small_conv->get("padding", Size{0, 0}).*axis ==
               kernel_padding.*axis * large_conv.get("dilation", Size{1, 1}).*axis;
  };
  if (!has_same_attribute("stride", Size{1, 1}) || !has_same_attribute("groups", int64_t{1}) ||
      !std::ranges::all_of(kSpatialAxes, are_centers_aligned)) {
    return {};
  }
  const std::array pad{kernel_padding.width, kernel_padding.width, kernel_padding.height,
                       kernel_padding.height};
  const ValueId padded_weight = graph.add("pad", {small_conv->inputs[kConvWeight]}, {{"pad", pad}});
  large_conv.inputs[kConvWeight] =
      graph.add("add", {large_conv.inputs[kConvWeight], padded_weight});
  const ValueId merged = graph.add(std::move(large_conv));
  const ValueId bias = small_conv->input(kConvBias);
  return bias == kNoValue ? merged : graph.fold_bias_into_conv(merged, bias);
}

}  // namespace

/// Applies RepVGG's reparameterization: conv(x, large) + conv(x, small) becomes
/// conv(x, large + zero_pad(small)), if the centers of the two kernels coincide.
Replacement reparameterize_branches(Rewriter& graph, const Node& node) {
  if (!is_add_without_alpha(node)) return {};
  return match_commutative(graph, node, merge_branch_into_conv);
}

}  // namespace nopad::detection
