#include <algorithm>
#include <utility>

#include <nopad/detection/graph/checked_graph.h>

namespace nopad::detection {

CheckedGraph::CheckedGraph(std::vector<Shape> input_shapes, const Weights& weights)
    : input_shapes_(std::move(input_shapes)), weights_(&weights) {
  for (const auto& [key, weight] : weights) {
    max_weight_elements_ = std::max<double>(max_weight_elements_, weight.numel());
  }
  for (const Shape& input : input_shapes_) {
    if (input.rank() == 4)
      max_input_pixels_ = std::max<double>(max_input_pixels_, input.spatial_size().pixels());
  }
}

ValueId CheckedGraph::add(Node node) {
  Shape shape = with_error_context(node.error_context(), [&] {
    return is_leaf(node) ? infer_leaf_shape(node) : infer_operator_shape(node);
  });
  if (shape.type == Shape::kConstant && !has_side_effects(node)) {
    const std::string key = c10::str(node.op, c10::IntArrayRef(node.inputs), node.attributes);
    const auto [entry, is_new] = constant_id_by_signature_.emplace(key, shapes_.size());
    if (!is_new) return entry->second;
  }
  shapes_.push_back(std::move(shape));
  return graph_.add(std::move(node));
}

const Shape& CheckedGraph::shape(ValueId id) const {
  static const Shape absent;
  return id == kNoValue ? absent : shapes_.at(id);
}

bool CheckedGraph::has_side_effects(const Node& node) const {
  if (is_leaf(node)) return false;
  if (find_operator(node.op).trait == OpTrait::kSideEffects) return true;
  if (node.get("dropout", 0.0) > 0) return true;
  // The attribute "uses_input" is F.batch_norm's `training`: statistics come from the input.
  const bool reduces_over_batch = node.op == "batch_norm" && shape(node.input(0)).is_batched();
  const bool has_running_statistics = node.input(3) != kNoValue;  // Input 3 is running_mean.
  return node.get("uses_input", false) && (reduces_over_batch || has_running_statistics);
}

Shape CheckedGraph::infer_leaf_shape(const Node& node) {
  check_equal("the number of inputs", node.inputs.size(), 0);
  if (node.op == "input") {
    check_range("the graph input's index", node.get<int64_t>("index"), 0,
                std::ssize(input_shapes_) - 1);
    return input_shapes_[node.get<int64_t>("index")];
  }
  const auto key = node.get<std::string>("key");
  TORCH_CHECK_VALUE(weights_->contains(key), "there is no tensor \"", key, "\"");
  const at::Tensor& weight = weights_->at(key);
  // The ONNX importer adds weights after construction.
  max_weight_elements_ = std::max<double>(max_weight_elements_, weight.numel());
  Shape shape{Shape::kConstant, weight.sizes().vec()};
  check_output_size(shape);
  return shape;
}

Shape CheckedGraph::infer_operator_shape(const Node& node) const {
  const OpDef& op = find_operator(node.op);
  check_range("the number of inputs", std::ssize(node.inputs), op.min_inputs, op.max_inputs);
  std::vector<Shape> inputs(get_kernel_arity(node));
  for (const auto& [index, id] : std::views::enumerate(node.inputs)) {
    const bool is_optional = index >= op.min_inputs && op.max_inputs != kMaxVariadicInputs;
    TORCH_CHECK_VALUE(is_optional || id != kNoValue, "input ", index, " is required, got null");
    inputs[index] = shape(id);
  }
  Shape output = op.infer_shape(node, inputs);
  check_output_size(output);
  return output;
}

/// Throws if `shape` is too large, to bound the memory of an untrusted graph. A ragged value has
/// a pixel count proportional to the input's, so checking it for one example input is enough.
void CheckedGraph::check_output_size(const Shape& shape) const {
  constexpr int64_t kMaxRank = 8, kMaxRaggedChannels = 1 << 15;
  constexpr double kMaxGrowthFactor = 16, kMaxDenseElements = 1 << 26,
                   kAlwaysAllowedConstantElements = 1 << 20;
  check_range("the output rank", shape.rank(), shape.is_batched() ? 1 : 0, kMaxRank);
  TORCH_CHECK_VALUE(!shape.is_batched() || shape.sizes[0] == 1,
                    "the output must keep the batch dimension of size 1, got ", shape);
  TORCH_CHECK_VALUE(std::ranges::all_of(shape.sizes, [](int64_t size) { return size > 0; }),
                    "the output must not be empty, got ", shape);
  const double elements = count_elements(shape.sizes);
  if (shape.type == Shape::kRagged) {
    check_limit("the output's channel count", shape.channels(), kMaxRaggedChannels);
    check_limit("the output's pixel count", elements / shape.channels(),
                kMaxGrowthFactor * max_input_pixels_);
  } else if (shape.type == Shape::kDense) {
    check_limit("the output's element count", elements, kMaxDenseElements);
  } else {
    check_limit("the constant's element count", elements,
                std::max(kAlwaysAllowedConstantElements, kMaxGrowthFactor * max_weight_elements_));
  }
}

}  // namespace nopad::detection
