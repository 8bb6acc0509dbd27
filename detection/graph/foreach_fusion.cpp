#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_neg.h>
#include <ATen/ops/_foreach_rsqrt.h>
#include <ATen/ops/_foreach_sub.h>

#include <cmath>

#include <nopad/detection/graph/foreach_fusion.h>

namespace nopad::detection {
namespace {

bool supports_foreach(const Node& node, const Shape& shape) {
  constexpr std::array<std::string_view, 7> kGroupableOperators{"number", "reshape", "add",  "sub",
                                                                "mul",    "neg",     "rsqrt"};
  return shape.type == Shape::kConstant && count_elements(shape.sizes) <= kMaxChannels &&
         std::ranges::contains(kGroupableOperators, node.op) && node.get("alpha", 1.0) == 1;
}

/// Returns `scalar` if `node` is `x + scalar`, where `scalar` is a "number" (constant) node.
std::optional<double> find_added_scalar(const Graph& graph, const Node& node) {
  if (node.op != "add" || graph.nodes[node.inputs[1]].op != "number") return {};
  return graph.nodes[node.inputs[1]].get<double>("value");
}

}  // namespace

std::vector<ForeachGroup> group_foreach_ops(const Graph& graph, Shapes shapes,
                                            const std::vector<bool>& has_side_effects) {
  // A node's depth is the length of the longest path to it from a weight or a scalar.
  // Nodes with the same depth do not depend on each other.
  constexpr int64_t kNotGroupable = INT32_MAX;
  std::vector<int64_t> depths(graph.nodes.size());
  // Groups run before all other nodes, so they must not read a buffer that a node mutates.
  for (const auto& [id, node] : std::views::enumerate(graph.nodes)) {
    if (!has_side_effects[id]) continue;
    for (const ValueId input : node.non_null_inputs()) depths[input] = kNotGroupable;
  }
  // The key is (depth, operator, added scalar or HUGE_VAL).
  std::map<std::tuple<int64_t, std::string, double>, ForeachGroup> groups;
  for (const auto& [id, node] : std::views::enumerate(graph.nodes)) {
    if (node.op == "weight") continue;
    int64_t& depth = depths[id];
    if (!supports_foreach(node, shapes[id])) depth = kNotGroupable;
    for (const ValueId input : node.non_null_inputs()) depth = std::max(depth, depths[input] + 1);
    if (depth >= kNotGroupable) continue;
    groups[{depth, node.op, find_added_scalar(graph, node).value_or(HUGE_VAL)}].push_back(id);
  }
  return {std::from_range, std::views::values(groups)};
}

bool try_run_foreach(const Graph& graph, const ForeachGroup& group, std::vector<Value>& values) {
  const Node& first_node = graph.nodes[group[0]];
  if (group.size() == 1 || first_node.op == "reshape" || first_node.op == "number") return false;
  std::array<std::vector<at::Tensor>, 2> operands;
  for (const ValueId id : group) {
    for (auto&& [tensors, input] : std::views::zip(operands, graph.nodes[id].inputs)) {
      // A foreach call has one autograd node, whose backward waits for the gradients of all layers.
      if (tensors.emplace_back(values[input].tensor).requires_grad()) return false;
    }
  }
  const auto& [left, right] = operands;
  const auto outputs = [&] {
    if (first_node.op == "rsqrt") return at::_foreach_rsqrt(left);
    if (first_node.op == "neg") return at::_foreach_neg(left);
    if (first_node.op == "mul") return at::_foreach_mul(left, right);
    if (first_node.op == "sub") return at::_foreach_sub(left, right);
    const std::optional<double> scalar = find_added_scalar(graph, first_node);
    return scalar ? at::_foreach_add(left, *scalar) : at::_foreach_add(left, right);
  }();
  for (const auto& [id, output] : std::views::zip(group, outputs)) values[id] = output;
  return true;
}

}  // namespace nopad::detection
