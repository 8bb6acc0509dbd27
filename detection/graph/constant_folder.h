#pragma once

#include <nopad/detection/graph/checked_graph.h>

namespace nopad::detection {

/// Evaluates the constant nodes of an inference graph, and embeds the results in its kernels. Nodes
/// must be visited in execution order, because each constant is freed after its last use.
class ConstantFolder {
 public:
  ConstantFolder(const Graph& graph, const Weights& weights, const at::TensorOptions& options,
                 Precision precision);

  Precision precision() const { return precision_; }

  void evaluate_constant(ValueId id);

  /// The constant inputs of a node that is not constant.
  struct Inputs {
    std::vector<Value> values;  // for each kernel argument; undefined unless it is a constant
    Precision precision;
    std::string key;  // equal for nodes that can share their packed weights
  };

  Inputs take_inputs(ValueId id);
  /// Checks the constants of node `id`, and returns copies in the program's dtype and device.
  std::vector<Value> convert(ValueId id, const Inputs& inputs);

  /// Returns the kernel of a non-constant node, with the node's constant inputs already bound.
  Kernel make_kernel(ValueId id);

 private:
  /// Returns one Value per input of `node`, which is undefined unless that input is a constant.
  /// Frees each constant for which `node` is the last user.
  std::vector<Value> take_constant_inputs(const Node& node);
  /// Throws if the total exceeds `max_total_elements_`.
  void add_to_element_total(const at::Tensor& constant);

  const Graph* graph_;
  const Weights* weights_;
  at::TensorOptions options_;
  Precision precision_;
  std::vector<Value> constant_values_;
  std::vector<int64_t> remaining_uses_;
  std::vector<bool> feeds_later_conv_;
  std::map<std::string, Kernel> kernel_cache_;  // Lets calls of one layer share packed weights.
  double total_elements_ = 0, max_total_elements_ = 1 << 26;
};

}  // namespace nopad::detection
