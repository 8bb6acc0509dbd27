// The graph IR. docs/graphs.md describes it.
#pragma once

#include <iosfwd>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include <nopad/detection/errors.h>
#include <nopad/detection/format/json.h>

namespace nopad::detection {

/// Each node has one output, so the index of a node also identifies its value.
using ValueId = int64_t;

/// Marks an omitted optional input, such as a bias.
inline constexpr ValueId kNoValue = -1;

struct Node {
  std::string op;  // The name of a registered operator, or "input" or "weight".
  std::vector<ValueId> inputs{};
  nlohmann::json attributes = nlohmann::json::object();
  std::string module{};  // The qualified name of the nn.Module that the node was traced from.

  /// Returns the attribute `name`, and throws if it is missing.
  template <typename T>
  T get(const std::string& name) const {
    TORCH_CHECK_VALUE(attributes.contains(name), "missing attribute \"", name, "\"");
    return with_error_context(name, [&] { return attributes.at(name).get<T>(); });
  }

  template <typename T>
  T get(const std::string& name, const T& default_value) const {
    return attributes.contains(name) ? get<T>(name) : default_value;
  }

  template <typename T>
  std::optional<T> get_optional(const std::string& name) const {
    return attributes.contains(name) ? std::optional(get<T>(name)) : std::nullopt;
  }

  ValueId input(size_t index) const { return index < inputs.size() ? inputs[index] : kNoValue; }

  /// Returns a view of the `inputs` that are not kNoValue.
  auto non_null_inputs(this auto& self) {
    return std::views::filter(self.inputs, [](ValueId id) { return id != kNoValue; });
  }

  /// Returns the prefix of error messages about this node.
  std::string error_context() const { return "nopad cannot run " + module + " (" + op + ")"; }
};

/// A list of nodes in execution order, without control flow.
struct Graph {
  struct Output {
    std::string name;
    ValueId value;
  };

  std::vector<Node> nodes;
  std::vector<Output> outputs;

  /// Parses a graph, and checks that every value is defined before it is used.
  static Graph from_json(const nlohmann::json& json);

  ValueId add(Node node);

  /// Returns, for each value, the number of node inputs and graph outputs that refer to it.
  std::vector<int64_t> count_uses() const;
};

std::ostream& operator<<(std::ostream& out, const Graph& graph);

}  // namespace nopad::detection
