// The table of elementwise operators. Python reads it to map torch functions to graph nodes.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/celu.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/hardtanh.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/relu6.h>
#include <ATen/ops/selu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include <cmath>

#include <nopad/detection/graph/operator_registry.h>
#include <nopad/detection/graph/pointwise_call.h>

namespace nopad::detection {
namespace {

struct PointwiseOp {
  PointwiseSignature signature;
  at::Tensor (*function)(at::TensorList, const Node&);
};

/// Passes a scalar `exponent` as at::Scalar, which enables ATen's fast paths, such as squaring.
at::Tensor compute_power(const at::Tensor& base, const at::Tensor& exponent) {
  const bool is_scalar = exponent.dim() == 0 && exponent.is_cpu() && !exponent.requires_grad();
  return is_scalar ? base.pow(exponent.item()) : base.pow(exponent);
}

// Wraps an expression of the operands `x` and the attributes of `node` in a lambda.
#define NOPAD_LAMBDA(...) \
  [](at::TensorList x, [[maybe_unused]] const Node& node) { return __VA_ARGS__; }

const std::vector<PointwiseOp>& get_pointwise_ops() {
  // Each entry is {{name, operand count, attribute names}, implementation}.
  static const std::vector<PointwiseOp> table = {
      {{"abs", 1, {}}, NOPAD_LAMBDA(x[0].abs())},
      {{"add", 2, {"alpha"}}, NOPAD_LAMBDA(x[0].add(x[1], node.get("alpha", 1.0)))},
      {{"addcmul", 3, {"value"}}, NOPAD_LAMBDA(x[0].addcmul(x[1], x[2], node.get("value", 1.0)))},
      {{"celu", 1, {"alpha"}}, NOPAD_LAMBDA(at::celu(x[0], node.get("alpha", 1.0)))},
      {{"clamp", 1, {"min", "max"}},
       NOPAD_LAMBDA(x[0].clamp(node.get("min", -HUGE_VAL), node.get("max", HUGE_VAL)))},
      {{"div", 2, {}}, NOPAD_LAMBDA(x[0].div(x[1]))},
      {{"elu", 1, {"alpha"}}, NOPAD_LAMBDA(at::elu(x[0], node.get("alpha", 1.0)))},
      {{"erf", 1, {}}, NOPAD_LAMBDA(x[0].erf())},
      {{"exp", 1, {}}, NOPAD_LAMBDA(x[0].exp())},
      {{"floor", 1, {}}, NOPAD_LAMBDA(x[0].floor())},
      {{"gelu", 1, {"approximate"}},
       NOPAD_LAMBDA(at::gelu(x[0], node.get<std::string>("approximate", "none")))},
      {{"hardsigmoid", 1, {}}, NOPAD_LAMBDA(at::hardsigmoid(x[0]))},
      {{"hardswish", 1, {}}, NOPAD_LAMBDA(at::hardswish(x[0]))},
      {{"hardtanh", 1, {"min_val", "max_val"}},
       NOPAD_LAMBDA(at::hardtanh(x[0], node.get("min_val", -1.0), node.get("max_val", 1.0)))},
      {{"leaky_relu", 1, {"negative_slope"}},
       NOPAD_LAMBDA(at::leaky_relu(x[0], node.get("negative_slope", 0.01)))},
      {{"log", 1, {}}, NOPAD_LAMBDA(x[0].log())},
      {{"maximum", 2, {}}, NOPAD_LAMBDA(x[0].maximum(x[1]))},
      {{"minimum", 2, {}}, NOPAD_LAMBDA(x[0].minimum(x[1]))},
      {{"mish", 1, {}}, NOPAD_LAMBDA(at::mish(x[0]))},
      {{"mul", 2, {}}, NOPAD_LAMBDA(x[0].mul(x[1]))},
      {{"neg", 1, {}}, NOPAD_LAMBDA(x[0].neg())},
      {{"pow", 2, {}}, NOPAD_LAMBDA(compute_power(x[0], x[1]))},
      {{"relu", 1, {}}, NOPAD_LAMBDA(x[0].relu())},
      {{"relu6", 1, {}}, NOPAD_LAMBDA(at::relu6(x[0]))},
      {{"rsqrt", 1, {}}, NOPAD_LAMBDA(x[0].rsqrt())},
      {{"selu", 1, {}}, NOPAD_LAMBDA(at::selu(x[0]))},
      {{"sigmoid", 1, {}}, NOPAD_LAMBDA(x[0].sigmoid())},
      {{"silu", 1, {}}, NOPAD_LAMBDA(at::silu(x[0]))},
      {{"softplus", 1, {"beta", "threshold"}},
       NOPAD_LAMBDA(at::softplus(x[0], node.get("beta", 1.0), node.get("threshold", 20.0)))},
      {{"sqrt", 1, {}}, NOPAD_LAMBDA(x[0].sqrt())},
      {{"square", 1, {}}, NOPAD_LAMBDA(x[0].square())},
      {{"sub", 2, {"alpha"}}, NOPAD_LAMBDA(x[0].sub(x[1], node.get("alpha", 1.0)))},
      {{"tanh", 1, {}}, NOPAD_LAMBDA(x[0].tanh())},
  };
  return table;
}

#undef NOPAD_LAMBDA

/// If any operand is ragged, each non-ragged operand must be a scalar or have height and width 1.
Shape infer_broadcast_shape(const Node& /*node*/, Shapes operands) {
  Shape output;
  for (const Shape& operand : operands) {
    output = {std::max(output.type, operand.type), at::infer_size(output.sizes, operand.sizes)};
  }
  for (const Shape& operand : operands) {
    if (operand.is_batched()) check_rank("each non-constant operand", operand, output.rank());
    if (output.type != Shape::kRagged || operand.rank() == 0) continue;
    const Size expected = operand.type == Shape::kRagged ? output.spatial_size() : Size{1, 1};
    TORCH_CHECK_VALUE(operand.rank() == 4 && operand.spatial_size() == expected, "the operand ",
                      operand, " does not broadcast over ", output);
  }
  return output;
}

}  // namespace

std::vector<OpDef> define_pointwise_operators() {
  std::vector<OpDef> operators;
  for (const auto& [signature, function] : get_pointwise_ops()) {
    const auto make_kernel = [function](const Node& node) -> Kernel {
      return [=, is_mul = node.op == "mul"](Values operands) {
        if (is_mul) {
          if (const auto product = try_multiply_per_channel(operands)) return *product;
        }
        return call_pointwise([&](at::TensorList x) { return function(x, node); }, operands);
      };
    };
    operators.push_back({signature.name, signature.operand_count, signature.operand_count,
                         infer_broadcast_shape, make_kernel});
  }
  return operators;
}

std::vector<PointwiseSignature> get_pointwise_signatures() {
  return {std::from_range, std::views::transform(get_pointwise_ops(), &PointwiseOp::signature)};
}

}  // namespace nopad::detection
