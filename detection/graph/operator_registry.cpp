#include <algorithm>

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {

const std::map<std::string, OpDef>& get_operator_registry() {
  static const std::map<std::string, OpDef> registry = [] {
    std::map<std::string, OpDef> operators;
    for (const auto define_operators :
         {define_attention_operators, define_convolution_operators, define_normalization_operators,
          define_pointwise_operators, define_position_embedding_operators,
          define_reduction_operators, define_shape_operators, define_shuffle_operators,
          define_spatial_operators, define_token_operators, define_window_partition_operators}) {
      for (const OpDef& op : define_operators()) operators.emplace(op.name, op);
    }
    return operators;
  }();
  return registry;
}

const OpDef& find_operator(const std::string& name) {
  const auto entry = get_operator_registry().find(name);
  TORCH_CHECK_VALUE(entry != get_operator_registry().end(), "unknown operator \"", name,
                    "\"; the model may need a newer nopad");
  return entry->second;
}

size_t get_kernel_arity(const Node& node) {
  const int max_inputs = find_operator(node.op).max_inputs;
  return max_inputs == kMaxVariadicInputs ? node.inputs.size() : max_inputs;
}

Value run_node(Node node, std::vector<Value> inputs, bool check_shapes) {
  const OpDef& op = find_operator(node.op);
  check_range("the number of inputs", std::ssize(inputs), op.min_inputs, op.max_inputs);
  node.inputs.resize(inputs.size());
  inputs.resize(get_kernel_arity(node));
  if (check_shapes) {
    std::vector<Shape> shapes(inputs.size());
    std::ranges::transform(inputs, shapes.begin(), [](const Value& input) {
      if (input.layout) return input.first_sample_shape();
      return input.tensor.defined() ? Shape{Shape::kConstant, input.tensor.sizes().vec()} : Shape();
    });
    with_error_context(node.op, [&] { op.infer_shape(node, shapes); });
  }
  return op.make_kernel(node)(inputs);
}

}  // namespace nopad::detection
