// Batch, instance, group, layer and RMS normalization, and softmax.
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>

#include <nopad/detection/graph/operator_registry.h>
#include <nopad/ops/layers/layer_norm/layer_norm.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {
namespace {

/// The names of a norm's optional inputs, which follow the first input.
constexpr std::array kNormParameterNames{"weight", "bias", "running_mean", "running_var"};

void check_norm_parameters(Shapes inputs, c10::IntArrayRef sizes) {
  for (const auto& [name, shape] : std::views::zip(kNormParameterNames, inputs.slice(1)))
    check_optional_weight(name, shape, sizes);
}

Shape infer_per_channel_norm_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  TORCH_CHECK_VALUE(input.rank() >= 2, "input must have a channel dimension, got ", input);
  check_norm_parameters(inputs, input.channels());
  check_divisible("input channels", input.channels(), "num_groups",
                  node.get<int64_t>("num_groups", 1));
  // "uses_input" is F.batch_norm's `training`: the statistics are computed from the input.
  TORCH_CHECK_VALUE(node.op == "group_norm" || node.get("uses_input", false) ||
                        (inputs[3].type != Shape::kAbsent && inputs[4].type != Shape::kAbsent),
                    "running_mean and running_var are required unless uses_input is true");
  node.get<double>("eps");  // Validates the attribute.
  return input;
}

ops::NormOptions make_norm_options(Values inputs, double eps) {
  return {inputs[1].optional_tensor(), inputs[2].optional_tensor(), eps};
}

Kernel make_group_norm_kernel(const Node& node) {
  return [groups = node.get<int64_t>("num_groups"), eps = node.get<double>("eps")](Values inputs) {
    return inputs[0].with_image_batch(
        ops::group_norm(inputs[0].to_image_batch(), groups, make_norm_options(inputs, eps)));
  };
}

/// Implements batch norm and instance norm. The inputs are x, followed by kNormParameterNames.
Kernel make_batch_norm_kernel(const Node& node) {
  return [normalize = node.op == "batch_norm" ? ops::batch_norm : ops::instance_norm,
          use_input_statistics = node.get("uses_input", false),
          momentum = node.get("momentum", 0.0), eps = node.get<double>("eps")](Values inputs) {
    return inputs[0].with_image_batch(
        normalize(inputs[0].to_image_batch(),
                  {inputs[3].optional_tensor(), inputs[4].optional_tensor(), momentum},
                  use_input_statistics, make_norm_options(inputs, eps)));
  };
}

/// Layer and RMS norm reduce over dimension 1 of a ragged input, and the last dimensions otherwise.
Shape infer_layer_norm_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  const auto normalized_shape = node.get<std::vector<int64_t>>("normalized_shape");
  const size_t dim_count = normalized_shape.size();
  check_range("the length of normalized_shape", std::ssize(normalized_shape), 1, input.rank() - 1);
  const c10::IntArrayRef sizes = input.sizes;
  check_equal(
      "normalized_shape", c10::IntArrayRef(normalized_shape),
      input.type == Shape::kRagged ? sizes.slice(1, 1) : sizes.slice(sizes.size() - dim_count));
  check_norm_parameters(inputs, normalized_shape);
  return input;
}

Kernel make_layer_norm_kernel(const Node& node) {
  return [eps = node.get("eps", 0.0),
          shape = node.get<std::vector<int64_t>>("normalized_shape")](Values inputs) {
    const Value& input = inputs[0];
    if (shape.size() == 1)
      return input.with_tensor(apply_layer_norm(input.tensor, make_norm_options(inputs, eps)));
    return input.with_tensor(at::layer_norm(input.tensor, shape, inputs[1].optional_tensor(),
                                            inputs[2].optional_tensor(), eps));
  };
}

Kernel make_rms_norm_kernel(const Node& node) {
  return [eps = node.get_optional<double>("eps"),
          shape = node.get<std::vector<int64_t>>("normalized_shape")](Values inputs) {
    return inputs[0].with_tensor(
        at::rms_norm(inputs[0].tensor, shape, inputs[1].optional_tensor(), eps));
  };
}

Shape infer_softmax_shape(const Node& node, Shapes inputs) {
  parse_dim_attribute(node, inputs[0]);  // Validates the attribute.
  return inputs[0];
}

Kernel make_softmax_kernel(const Node& node) {
  return [dim = node.get<int64_t>("dim")](Values inputs) {
    return inputs[0].with_tensor(inputs[0].tensor.softmax(dim));
  };
}

}  // namespace

std::vector<OpDef> define_normalization_operators() {
  using enum OpTrait;
  return {
      {"batch_norm", 1, 5, infer_per_channel_norm_shape, make_batch_norm_kernel, kFloat32Constants},
      {"instance_norm", 1, 5, infer_per_channel_norm_shape, make_batch_norm_kernel,
       kFloat32Constants},
      {"group_norm", 1, 3, infer_per_channel_norm_shape, make_group_norm_kernel, kFloat32Constants},
      {"layer_norm", 1, 3, infer_layer_norm_shape, make_layer_norm_kernel},
      {"rms_norm", 1, 2, infer_layer_norm_shape, make_rms_norm_kernel},
      {"softmax", 1, 1, infer_softmax_shape, make_softmax_kernel}};
}

}  // namespace nopad::detection
