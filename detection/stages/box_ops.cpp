#include <ATen/ops/cat.h>
#include <ATen/ops/pad.h>

#include <nopad/detection/stages/box_ops.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {

// sigmoid(x) is the softmax of [x, 0], and ATen's softmax computes every row in the same way.
at::Tensor batch_invariant_sigmoid(const at::Tensor& logits) {
  constexpr double kSaturatedLogit = 1e4;  // an infinite logit would give NaN
  const at::Tensor pairs = at::pad(logits.clamp_max(kSaturatedLogit).unsqueeze(-1), {0, 1});
  return pairs.softmax(-1).select(-1, 0).contiguous();
}

at::Tensor convert_to_corners(const at::Tensor& centers, const at::Tensor& sizes) {
  const at::Tensor half_sizes = sizes.mul(0.5);
  return at::cat({centers.sub(half_sizes), centers.add(half_sizes)}, 1);
}

at::Tensor encode_boxes(const at::Tensor& reference_boxes, const at::Tensor& targets,
                        const ops::BoxCoderConfig& coder) {
  const at::Tensor sizes = reference_boxes.slice(1, 2).sub(reference_boxes.slice(1, 0, 2));
  const at::Tensor target_sizes = targets.slice(1, 2).sub(targets.slice(1, 0, 2));
  const at::Tensor centers = reference_boxes.slice(1, 0, 2).add(sizes, 0.5);
  const at::Tensor target_centers = targets.slice(1, 0, 2).add(target_sizes, 0.5);
  return at::cat({target_centers.sub(centers).div(sizes), target_sizes.div(sizes).log()}, 1)
      .mul_(copy_to_device(c10::ArrayRef<double>(coder.weights), targets.device()));
}

at::Tensor compute_giou_loss(const at::Tensor& boxes, const at::Tensor& gt_boxes) {
  constexpr double kEpsilon = 1e-7;
  // Element 0 is the top left corner, and element 1 is the bottom right corner.
  const std::vector<at::Tensor> corners = boxes.chunk(2, 1), gt_corners = gt_boxes.chunk(2, 1);
  const auto compute_area = [](const at::Tensor& sizes) {
    return sizes.select(1, 0).mul(sizes.select(1, 1));
  };
  const at::Tensor intersection =
      compute_area(corners[1].minimum(gt_corners[1]).sub(corners[0].maximum(gt_corners[0])).relu());
  const at::Tensor union_area = compute_area(corners[1].sub(corners[0]))
                                    .add(compute_area(gt_corners[1].sub(gt_corners[0])))
                                    .sub(intersection);
  const at::Tensor enclosing_area =
      compute_area(corners[1].maximum(gt_corners[1]).sub(corners[0].minimum(gt_corners[0])));
  return enclosing_area.sub(union_area)
      .div(enclosing_area.add(kEpsilon))
      .sub(intersection.div(union_area.add(kEpsilon)))
      .add(1);
}

at::Tensor has_min_size(const at::Tensor& boxes, double min_size) {
  const at::Tensor widths = boxes.select(-1, 2).sub(boxes.select(-1, 0));
  const at::Tensor heights = boxes.select(-1, 3).sub(boxes.select(-1, 1));
  return widths.ge(min_size).logical_and_(heights.ge(min_size));
}

at::Tensor broadcast_to_boxes(c10::ArrayRef<double> image_values, int64_t column_count,
                              c10::IntArrayRef offsets, const at::TensorOptions& options) {
  const at::Tensor device_values =
      copy_to_device(image_values, options.device()).to(options.dtype());
  return ops::segment_broadcast(device_values.view({-1, column_count}), offsets);
}

at::Tensor broadcast_image_sizes(const Layout& image_layout, c10::IntArrayRef offsets,
                                 const at::TensorOptions& options) {
  std::vector<double> sizes;
  for (const Size& size : image_layout.sizes())
    sizes.append_range(std::array{size.width, size.height});
  return broadcast_to_boxes(sizes, 2, offsets, options).unsqueeze(1);
}

}  // namespace nopad::detection
