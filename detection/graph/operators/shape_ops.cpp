// Scalars, views, concatenation, and the random and stateful operators that only training uses.
// A Value with a `layout` is ragged: a [pixels of all images, C] tensor, with each image's size.
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/feature_dropout.h>
#include <ATen/ops/scalar_tensor.h>

#include <nopad/detection/graph/operator_registry.h>

namespace nopad::detection {
namespace {

using IntList = std::vector<int64_t>;

Shape infer_same_shape(const Node& /*node*/, Shapes inputs) { return inputs[0]; }

/// A "number" node is a scalar constant.
Shape infer_scalar_shape(const Node& node, Shapes /*inputs*/) {
  node.get<double>("value");  // Validates the attribute.
  return {Shape::kConstant, {}};
}

Kernel make_scalar_kernel(const Node& node) {
  const at::Tensor scalar = at::scalar_tensor(node.get<double>("value"), at::kDouble);
  return [scalar](Values) { return Value(scalar); };
}

/// In the `shape` attribute, a leading -1 is the batch size: the number of images or boxes.
Shape parse_shape_attribute(const Node& node, Shape::Type type) {
  Shape shape{type, node.get<IntList>("shape")};
  if (shape.is_batched() && shape.rank() > 0 && shape.sizes[0] == -1) shape.sizes[0] = 1;
  for (const int64_t size : shape.sizes) check_range("shape", size, 1, INT32_MAX);
  return shape;
}

/// Replaces a leading -1 in `sizes` with the batch size of `input`.
IntList resolve_batch_size(IntList sizes, const Value& input) {
  if (!sizes.empty() && sizes[0] == -1) {
    sizes[0] = input.layout ? input.layout->size() : input.tensor.size(0);
  }
  return sizes;
}

void check_not_ragged(const Shape& input) {
  TORCH_CHECK_VALUE(input.type != Shape::kRagged, "input must be dense or constant, got ", input);
}

Shape infer_reshape_shape(const Node& node, Shapes inputs) {
  check_not_ragged(inputs[0]);
  Shape output = parse_shape_attribute(node, inputs[0].type);
  TORCH_CHECK_VALUE(count_elements(output.sizes) == count_elements(inputs[0].sizes),
                    "cannot reshape ", inputs[0], " to ", output);
  return output;
}

Kernel make_reshape_kernel(const Node& node) {
  return [sizes = node.get<IntList>("shape")](Values inputs) {
    return inputs[0].tensor.reshape(resolve_batch_size(sizes, inputs[0]));
  };
}

Shape infer_permute_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  const auto dims = node.get<IntList>("dims");
  check_not_ragged(input);
  check_permutation("dims", dims, input.rank());
  if (input.is_batched()) check_equal("dims[0] of a batched input", dims[0], 0);
  Shape output{input.type};
  for (const int64_t dim : dims) output.sizes.push_back(input.sizes[dim]);
  return output;
}

Kernel make_permute_kernel(const Node& node) {
  return
      [dims = node.get<IntList>("dims")](Values inputs) { return inputs[0].tensor.permute(dims); };
}

Shape infer_cat_shape(const Node& node, Shapes inputs) {
  Shape output = inputs[0], expected = inputs[0];
  const int64_t dim = parse_dim_attribute(node, output);
  for (const Shape& input : inputs.slice(1)) {
    check_rank("each input", input, output.rank());
    expected.sizes[dim] = input.sizes[dim];
    check_equal("each input", input, expected);
    output.sizes[dim] += input.sizes[dim];
  }
  return output;
}

Kernel make_cat_kernel(const Node& node) {
  return [dim = node.get<int64_t>("dim")](Values inputs) {
    const Value& first_input = inputs[0];
    std::vector<at::Tensor> tensors;
    for (const Value& input : inputs) {
      TORCH_CHECK_VALUE(input.layout == first_input.layout,
                        "the images differ in size: ", first_input.to_image_batch(), " and ",
                        input.to_image_batch());
      tensors.push_back(input.tensor);
    }
    return first_input.with_tensor(at::cat(tensors, dim));
  };
}

Shape infer_narrow_shape(const Node& node, Shapes inputs) {
  Shape shape = inputs[0];
  const auto start = node.get<int64_t>("start"), length = node.get<int64_t>("length");
  int64_t& size = shape.sizes[parse_dim_attribute(node, shape)];
  check_range("start", start, 0, size - 1);
  check_range("length", length, 1, size - start);
  size = length;
  return shape;
}

Kernel make_narrow_kernel(const Node& node) {
  return [dim = node.get<int64_t>("dim"), start = node.get<int64_t>("start"),
          length = node.get<int64_t>("length")](Values inputs) {
    return inputs[0].with_tensor(inputs[0].tensor.narrow(dim, start, length));
  };
}

Kernel make_detach_kernel(const Node& /*node*/) {
  return [](Values inputs) { return inputs[0].with_tensor(inputs[0].tensor.detach()); };
}

Kernel make_dropout_kernel(const Node& node) {
  return [probability = node.get<double>("p"),
          drops_channels = node.op == "dropout2d"](Values inputs) {
    const Value& input = inputs[0];
    TORCH_CHECK_VALUE(!drops_channels || !input.layout,
                      "dropout2d: input must be dense, got ragged");
    return input.with_tensor(drops_channels
                                 ? at::feature_dropout(input.tensor, probability, /*train=*/true)
                                 : at::dropout(input.tensor, probability, /*train=*/true));
  };
}

/// The input of a random operator provides only the batch size, the dtype and the device.
Shape infer_random_shape(const Node& node, Shapes /*inputs*/) {
  return parse_shape_attribute(node, Shape::kDense);
}

Kernel make_bernoulli_kernel(const Node& node) {
  return [sizes = node.get<IntList>("shape"),
          probability = node.get<double>("p")](Values inputs) -> Value {
    return inputs[0].tensor.new_empty(resolve_batch_size(sizes, inputs[0])).bernoulli_(probability);
  };
}

Kernel make_uniform_kernel(const Node& node) {
  return [sizes = node.get<IntList>("shape")](Values inputs) -> Value {
    return inputs[0].tensor.new_empty(resolve_batch_size(sizes, inputs[0])).uniform_();
  };
}

/// Implements "count", which increments a batch norm's `num_batches_tracked` in place.
Kernel make_increment_kernel(const Node& /*node*/) {
  return [](Values inputs) -> Value { return inputs[0].tensor.add_(1); };
}

}  // namespace

std::vector<OpDef> define_shape_operators() {
  using enum OpTrait;
  return {{"number", 0, 0, infer_scalar_shape, make_scalar_kernel},
          {"reshape", 1, 1, infer_reshape_shape, make_reshape_kernel, kView},
          {"permute", 1, 1, infer_permute_shape, make_permute_kernel, kView},
          {"cat", 1, kMaxVariadicInputs, infer_cat_shape, make_cat_kernel},
          {"narrow", 1, 1, infer_narrow_shape, make_narrow_kernel, kView},
          {"detach", 1, 1, infer_same_shape, make_detach_kernel, kView},
          {"dropout", 1, 1, infer_same_shape, make_dropout_kernel, kSideEffects},
          {"dropout2d", 1, 1, infer_same_shape, make_dropout_kernel, kSideEffects},
          {"bernoulli", 1, 1, infer_random_shape, make_bernoulli_kernel, kSideEffects},
          {"uniform", 1, 1, infer_random_shape, make_uniform_kernel, kSideEffects},
          {"count", 1, 1, infer_same_shape, make_increment_kernel, kSideEffects}};
}

}  // namespace nopad::detection
