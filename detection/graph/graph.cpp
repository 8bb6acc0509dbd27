#include <ostream>

#include <nopad/detection/graph/graph.h>

namespace nopad::detection {

Graph Graph::from_json(const nlohmann::json& json) {
  constexpr int64_t kMaxNodes = 50'000, kMaxOutputs = 64;
  check_range("the number of nodes", std::ssize(json.at("nodes")), 1, kMaxNodes);
  check_range("the number of outputs", std::ssize(json.at("outputs")), 1, kMaxOutputs);
  Graph graph;
  const auto parse_value_id = [&](const nlohmann::json& id) {
    check_range("the index of an earlier node", id.get<ValueId>(), 0, std::ssize(graph.nodes) - 1);
    return id.get<ValueId>();
  };
  for (const nlohmann::json& entry : json.at("nodes")) {
    // A model file stores a node's attributes under the key "settings".
    Node node{entry.at("op"), {}, entry.at("settings"), entry.at("module")};
    with_error_context(node.error_context(), [&] {
      TORCH_CHECK_VALUE(node.attributes.is_object(), "\"settings\" must be an object, got ",
                        node.attributes.type_name());
      for (const nlohmann::json& id : entry.at("inputs")) {
        node.inputs.push_back(id.is_null() ? kNoValue : parse_value_id(id));
      }
    });
    graph.add(std::move(node));
  }
  for (const nlohmann::json& output : json.at("outputs")) {
    graph.outputs.push_back({output.at(0), parse_value_id(output.at(1))});
  }
  return graph;
}

ValueId Graph::add(Node node) {
  nodes.push_back(std::move(node));
  return std::ssize(nodes) - 1;
}

std::vector<int64_t> Graph::count_uses() const {
  std::vector<int64_t> use_counts(nodes.size());
  for (const Node& node : nodes) {
    for (const ValueId input : node.non_null_inputs()) ++use_counts[input];
  }
  for (const Output& output : outputs) ++use_counts[output.value];
  return use_counts;
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  for (const auto& [id, node] : std::views::enumerate(graph.nodes)) {
    std::vector<std::string> arguments;
    arguments.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) {
      arguments.push_back(input == kNoValue ? "none" : c10::str('%', input));
    }
    for (const auto& [name, value] : node.attributes.items()) {
      arguments.push_back(name + "=" + value.dump());
    }
    out << '%' << id << " = " << node.op << '(' << c10::Join(", ", arguments) << ")  # "
        << node.module << '\n';
  }
  for (const Graph::Output& output : graph.outputs) {
    out << "output \"" << output.name << "\" = %" << output.value << '\n';
  }
  return out;
}

}  // namespace nopad::detection
