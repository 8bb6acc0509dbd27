// Reductions with keepdim=True. Reducing a ragged batch over H and W gives a dense [N, C, 1, 1].
#include <ATen/ops/cat.h>

#include <set>

#include <nopad/detection/graph/operator_registry.h>
#include <nopad/nested/box_batch.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {
namespace {

Shape infer_reduction_shape(const Node& node, Shapes inputs) {
  Shape shape = inputs[0];
  const auto dims = node.get<std::set<int64_t>>("dim");
  TORCH_CHECK_VALUE(!dims.empty(), "dim must not be empty");
  for (const int64_t dim : dims) {
    check_range("dim", dim, shape.is_batched() ? 1 : 0, shape.rank() - 1);
    shape.sizes[dim] = 1;
  }
  if (shape.type == Shape::kRagged) {
    TORCH_CHECK_VALUE(dims.contains(2) == dims.contains(3),
                      "dim must contain both 2 and 3, or neither, for a ragged input, got ",
                      node.attributes.at("dim"));
    if (dims.contains(2)) shape.type = Shape::kDense;
  }
  return shape;
}

at::Tensor reduce_dense(const Node& node, const at::Tensor& input, c10::IntArrayRef dims) {
  constexpr bool kKeepDim = true;
  if (node.op == "mean") return input.mean(dims, kKeepDim);
  if (node.op == "sum") return input.sum(dims, kKeepDim);
  if (node.op == "amax") return input.amax(dims, kKeepDim);
  if (node.op == "amin") return input.amin(dims, kKeepDim);
  if (node.op == "norm") return input.norm(node.get("p", 2.0), dims, kKeepDim);
  const std::optional<at::Scalar> correction = node.get("correction", 1.0);
  return node.op == "var" ? input.var(dims, correction, kKeepDim)
                          : input.std(dims, correction, kKeepDim);
}

/// Reduces the pixels of each image to float64 [N, C] with one kernel call for the batch. Returns
/// an undefined tensor unless `node` is a mean, a sum or an L2 norm.
at::Tensor try_reduce_per_image(const Node& node, const ImageBatch& input) {
  const std::vector<int64_t>& offsets = input.layout().offsets();
  if (node.op == "mean") return ops::segment_means(input.values(), offsets);
  if (node.op == "sum") return ops::segment_sums(input.values(), offsets);
  if (node.op != "norm" || node.get("p", 2.0) != 2) return {};
  const at::Tensor values = input.values().to(box_dtype(input.values().scalar_type()));
  const at::Tensor squared_norms = ops::segment_sums(values.square(), offsets);
  // Where the norm is 0, the masks make the gradient 0 instead of NaN, as in torch.
  const at::Tensor is_zero = squared_norms.eq(0);
  return squared_norms.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0);
}

Kernel make_reduction_kernel(const Node& node) {
  return [node, dims = std::ranges::to<std::vector>(node.get<std::set<int64_t>>("dim"))](
             Values inputs) -> Value {
    const Value& input = inputs[0];
    if (!input.layout || dims.back() == 1)
      return input.with_tensor(reduce_dense(node, input.tensor, dims));
    const ImageBatch batch = input.to_image_batch();
    if (at::Tensor reduced = try_reduce_per_image(node, batch); reduced.defined()) {
      if (dims.front() == 1) reduced = reduce_dense(node, reduced, 1);
      return reduced.to(input.tensor.dtype()).view({batch.size(), reduced.size(1), 1, 1});
    }
    std::vector<at::Tensor> per_image;
    for (const at::Tensor& image : batch.unbind()) {
      per_image.push_back(reduce_dense(node, image.unsqueeze(0).contiguous(), dims));
    }
    return at::cat(per_image);
  };
}

}  // namespace

std::vector<OpDef> define_reduction_operators() {
  std::vector<OpDef> operators;
  for (const char* name : {"mean", "sum", "amax", "amin", "norm", "var", "std"}) {
    operators.push_back({name, 1, 1, infer_reduction_shape, make_reduction_kernel});
  }
  return operators;
}

}  // namespace nopad::detection
