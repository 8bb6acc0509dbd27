#include <algorithm>
#include <array>

#include <nopad/detection/graph/operators/activations.h>

namespace nopad::detection {
namespace {

/// The names are in the order of the Activation enumerators.
constexpr std::array<std::string_view, 6> kActivationNames{"none",      "relu", "relu6",
                                                           "hardswish", "silu", "gelu"};

}  // namespace

std::optional<std::string> get_fusable_activation_name(const Node& node) {
  if (node.op == "hardtanh" && node.get("min_val", -1.0) == 0 && node.get("max_val", 1.0) == 6) {
    return "relu6";  // nn.ReLU6 is traced as hardtanh.
  }
  if (!std::ranges::contains(kActivationNames, node.op)) return {};
  if (node.get<std::string>("approximate", "none") != "none") return {};
  return node.op;
}

Activation parse_activation(const std::string& name) {
  const auto* match = std::ranges::find(kActivationNames, name);
  TORCH_CHECK_VALUE(match != kActivationNames.end(),
                    "activation must be none, relu, relu6, hardswish, silu or gelu, got ", name);
  return static_cast<Activation>(match - kActivationNames.begin());
}

Activation get_fused_activation(const Node& conv) {
  return parse_activation(conv.get<std::string>("activation", "none"));
}

}  // namespace nopad::detection
