#pragma once

#include <nopad/detection/graph/checked_graph.h>

namespace nopad::detection {

/// Validates `graph`, and applies all rewrite rules, which are the same for training and inference.
/// The result still contains dead nodes.
CheckedGraph optimize_graph(const Graph& graph, std::vector<Shape> input_shapes,
                            const Weights& weights);

/// Copies a graph node by node, and tries the rewrite rules on each node. A rule never mutates an
/// earlier node: it appends a fused copy, at a position where all of its inputs are defined.
class Rewriter {
 public:
  explicit Rewriter(CheckedGraph graph) : graph_(std::move(graph)) {}

  CheckedGraph rewrite_graph(const Graph& source) &&;

  const Node& node(ValueId id) const { return graph_.node(id); }
  /// Returns a copy, because adding a node invalidates references.
  Shape shape(ValueId id) const { return graph_.shape(id); }
  /// Returns the number of uses of `id` in the source graph.
  int64_t use_count(ValueId id) const;
  /// Returns whether `id` is a conv2d with use_count <= `max_uses` and no residual or activation.
  bool is_fusable_conv(ValueId id, int64_t max_uses = 1) const;

  ValueId add(Node node) { return graph_.add(std::move(node)); }
  ValueId add(const char* op, std::vector<ValueId> inputs,
              nlohmann::json attributes = nlohmann::json::object());
  ValueId reshape(ValueId input, const std::vector<int64_t>& sizes);
  ValueId permute(ValueId input, const std::vector<int64_t>& dims);
  /// Appends a convolution that computes `conv * scale`, where `scale` is [C] or a scalar.
  ValueId fold_scale_into_conv(ValueId conv, ValueId scale);
  /// Appends a convolution that computes `conv + bias`, where `bias` is [C].
  ValueId fold_bias_into_conv(ValueId conv, ValueId bias);
  /// Appends the nodes for `weight / sqrt(running_var + eps)` of a `batch_norm` node.
  ValueId add_batch_norm_scale(const Node& batch_norm);

 private:
  ValueId rewrite_node(const Node& node);

  CheckedGraph graph_;
  std::map<ValueId, int64_t> use_counts_;
  std::string current_module_;  // The nn.Module name that new nodes get, for error messages.
};

}  // namespace nopad::detection
