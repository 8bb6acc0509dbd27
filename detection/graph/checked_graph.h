#pragma once

#include <map>

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {

/// Maps `state_dict` keys to tensors.
using Weights = std::map<std::string, at::Tensor>;

/// A leaf has no inputs: an "input" node reads the graph input given by its "index" attribute, and
/// a "weight" node reads the tensor named by its "key" attribute.
inline bool is_leaf(const Node& node) { return node.op == "input" || node.op == "weight"; }

/// A graph that runs shape inference and checks the size limits as each node is added.
class CheckedGraph {
 public:
  CheckedGraph(std::vector<Shape> input_shapes, const Weights& weights);

  /// Appends `node` and returns its id. Returns the id of an identical constant node if one exists.
  ValueId add(Node node);
  void add_output(Graph::Output output) { graph_.outputs.push_back(std::move(output)); }

  const Graph& graph() const { return graph_; }
  const Node& node(ValueId id) const { return graph_.nodes.at(id); }
  const Shape& shape(ValueId id) const;
  /// Returns whether `node` consumes random numbers, mutates a buffer or uses batch statistics.
  bool has_side_effects(const Node& node) const;

 private:
  Shape infer_leaf_shape(const Node& node);
  Shape infer_operator_shape(const Node& node) const;
  void check_output_size(const Shape& shape) const;

  Graph graph_;
  std::vector<Shape> shapes_, input_shapes_;
  const Weights* weights_;
  std::map<std::string, ValueId> constant_id_by_signature_;
  double max_weight_elements_ = 0, max_input_pixels_ = 0;
};

}  // namespace nopad::detection
