#include <nopad/detection/graph/operators/activations.h>
#include <nopad/detection/graph/passes/rules.h>

namespace nopad::detection {

CheckedGraph optimize_graph(const Graph& graph, std::vector<Shape> input_shapes,
                            const Weights& weights) {
  return Rewriter(CheckedGraph(std::move(input_shapes), weights)).rewrite_graph(graph);
}

CheckedGraph Rewriter::rewrite_graph(const Graph& source) && {
  const std::vector<int64_t> source_use_counts = source.count_uses();
  std::vector<ValueId> new_ids(source.nodes.size());
  for (const auto& [id, source_node] : std::views::enumerate(source.nodes)) {
    Node node = source_node;
    for (ValueId& input : node.non_null_inputs()) input = new_ids[input];
    current_module_ = node.module;
    new_ids[id] = rewrite_node(node);
    use_counts_[new_ids[id]] += source_use_counts[id];
  }
  for (const auto& [name, id] : source.outputs) graph_.add_output({name, new_ids[id]});
  return std::move(graph_);
}

ValueId Rewriter::rewrite_node(const Node& node) {
  const ValueId unmodified_id = graph_.add(node);  // Validates the node before any rule reads it.
  if (!shape(unmodified_id).is_batched()) return unmodified_id;
  for (const auto rule : kRewriteRules) {
    if (const Replacement replacement = rule(*this, node)) return *replacement;
  }
  return unmodified_id;
}

int64_t Rewriter::use_count(ValueId id) const {
  return use_counts_.contains(id) ? use_counts_.at(id) : 0;
}

bool Rewriter::is_fusable_conv(ValueId id, int64_t max_uses) const {
  return node(id).op == "conv2d" && shape(id).is_batched() && use_count(id) <= max_uses &&
         node(id).input(kConvResidual) == kNoValue &&
         get_fused_activation(node(id)) == Activation::kNone;
}

ValueId Rewriter::add(const char* op, std::vector<ValueId> inputs, nlohmann::json attributes) {
  return graph_.add({op, std::move(inputs), std::move(attributes), current_module_});
}

ValueId Rewriter::reshape(ValueId input, const std::vector<int64_t>& sizes) {
  return add("reshape", {input}, {{"shape", sizes}});
}

ValueId Rewriter::permute(ValueId input, const std::vector<int64_t>& dims) {
  return add("permute", {input}, {{"dims", dims}});
}

ValueId Rewriter::fold_scale_into_conv(ValueId conv, ValueId scale) {
  Node node = graph_.node(conv);
  const ValueId weight_scale =
      shape(scale).rank() == 0 ? scale : reshape(scale, {shape(conv).channels(), 1, 1, 1});
  node.inputs[kConvWeight] = add("mul", {node.inputs[kConvWeight], weight_scale});
  const ValueId bias = node.input(kConvBias);
  if (bias != kNoValue) node.inputs[kConvBias] = add("mul", {bias, scale});
  return graph_.add(std::move(node));
}

ValueId Rewriter::fold_bias_into_conv(ValueId conv, ValueId bias) {
  Node node = graph_.node(conv);
  if (node.input(kConvBias) != kNoValue) bias = add("add", {node.input(kConvBias), bias});
  node.inputs = {node.inputs[0], node.inputs[kConvWeight], bias};
  return graph_.add(std::move(node));
}

ValueId Rewriter::add_batch_norm_scale(const Node& batch_norm) {
  const ValueId weight = batch_norm.input(1), running_var = batch_norm.input(4);
  const ValueId eps = add("number", {}, {{"value", batch_norm.get<double>("eps")}});
  const ValueId inverse_std = add("rsqrt", {add("add", {running_var, eps})});
  return weight == kNoValue ? inverse_std : add("mul", {inverse_std, weight});
}

}  // namespace nopad::detection
