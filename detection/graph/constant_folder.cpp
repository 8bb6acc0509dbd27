#include <utility>

#include <nopad/detection/graph/constant_folder.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/nested/box_batch.h>

namespace nopad::detection {

ConstantFolder::ConstantFolder(const Graph& graph, const Weights& weights,
                               const at::TensorOptions& options, Precision precision)
    : graph_(&graph),
      weights_(&weights),
      options_(options),
      precision_(precision),
      constant_values_(graph.nodes.size()),
      remaining_uses_(graph.count_uses()),
      feeds_later_conv_(graph.nodes.size()) {
  // An untrusted graph could otherwise exhaust memory by making many copies of one weight.
  constexpr double kMaxUsesPerWeight = 32;
  for (const auto& [key, weight] : weights)
    max_total_elements_ += kMaxUsesPerWeight * weight.numel();
  for (const auto& [id, node] : std::views::enumerate(graph.nodes) | std::views::reverse) {
    if (!feeds_later_conv_[id] && node.op != "conv2d") continue;
    for (const ValueId input : node.non_null_inputs()) feeds_later_conv_[input] = true;
  }
}

std::vector<Value> ConstantFolder::take_constant_inputs(const Node& node) {
  std::vector<Value> inputs(get_kernel_arity(node));
  for (auto&& [input, id] : std::views::zip(inputs, node.inputs)) {
    if (id == kNoValue) continue;
    input =
        --remaining_uses_[id] == 0 ? std::exchange(constant_values_[id], {}) : constant_values_[id];
  }
  return inputs;
}

void ConstantFolder::add_to_element_total(const at::Tensor& constant) {
  total_elements_ += constant.numel();
  check_limit("the element count of all constants", total_elements_, max_total_elements_);
}

void ConstantFolder::evaluate_constant(ValueId id) {
  const Node& node = graph_->nodes[id];
  if (node.op == "weight") {
    // Norm parameters are folded in float64, so that each folded weight is rounded only once.
    // Other weights use at least float32: `box_dtype` promotes 16-bit dtypes to it.
    const at::Tensor& weight = weights_->at(node.get<std::string>("key"));
    constant_values_[id] =
        weight.to(weight.dim() <= 1 ? at::kDouble : box_dtype(weight.scalar_type()));
    return;
  }
  constant_values_[id] = find_operator(node.op).make_kernel(node)(take_constant_inputs(node));
  add_to_element_total(constant_values_[id].tensor);
}

ConstantFolder::Inputs ConstantFolder::take_inputs(ValueId id) {
  const Node& node = graph_->nodes[id];
  // A final convolution does not use int8: its quantization error would go directly to the output.
  const Precision precision =
      feeds_later_conv_[id] ? precision_ : std::min(precision_, Precision::kFast);
  Inputs inputs{take_constant_inputs(node), precision,
                c10::str(node.op, node.attributes.dump(), static_cast<int>(precision))};
  for (const auto& [constant, input] : std::views::zip(inputs.values, node.inputs)) {
    const bool is_runtime_input = input != kNoValue && !constant.tensor.defined();
    inputs.key += is_runtime_input ? " runtime_input" : c10::str(' ', input);
  }
  return inputs;
}

std::vector<Value> ConstantFolder::convert(ValueId id, const Inputs& inputs) {
  const bool keeps_float32 =
      find_operator(graph_->nodes[id].op).trait == OpTrait::kFloat32Constants;
  const at::TensorOptions options = keeps_float32 ? options_.dtype(at::kFloat) : options_;
  const at::ScalarType dtype = options.dtype().toScalarType();
  std::vector<Value> constants = inputs.values;
  for (Value& constant : constants) {
    if (!constant.tensor.defined()) continue;
    TORCH_CHECK_VALUE(is_finite_in_dtype(constant.tensor, dtype),
                      "the weights, with any norm folded in, are not finite in ",
                      c10::getDtypeNames(dtype).first);
    add_to_element_total(constant.tensor);
    // Scalars need no conversion: ATen accepts them with operands of any dtype and device.
    if (constant.tensor.dim() > 0)
      constant = constant.tensor.to(options, /*non_blocking=*/false, /*copy=*/true);
  }
  return constants;
}

Kernel ConstantFolder::make_kernel(ValueId id) {
  const Node& node = graph_->nodes[id];
  const OpDef& op = find_operator(node.op);
  const Inputs constant_inputs = take_inputs(id);
  Kernel& kernel = kernel_cache_[constant_inputs.key];
  if (kernel) return kernel;
  const std::vector<Value> constants = convert(id, constant_inputs);
  if (op.prepack) return kernel = op.prepack(node, constants);
  return kernel = [constants, base_kernel = op.make_kernel(node)](Values arguments) {
    std::vector<Value> inputs = arguments.vec();
    for (auto&& [input, constant] : std::views::zip(inputs, constants)) {
      if (constant.tensor.defined()) input = constant;
    }
    return base_kernel(inputs);
  };
}

}  // namespace nopad::detection
