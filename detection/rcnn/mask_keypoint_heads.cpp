#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cross_entropy_loss.h>

#include <nopad/detection/rcnn/mask_keypoint_heads.h>
#include <nopad/detection/stages/box_ops.h>

namespace nopad::detection {
namespace {

void check_predictor_logits(const char* head_name, const at::Tensor& logits, const BoxBatch& boxes,
                            int64_t min_channels) {
  const int64_t box_count = boxes.values().size(0);
  TORCH_CHECK_VALUE(logits.dim() == 4 && logits.size(0) == box_count &&
                        logits.size(1) >= min_channels && logits.size(2) == logits.size(3),
                    "the ", head_name, " predictor must return [", box_count, ", at least ",
                    min_channels, ", size, size], got ", logits.sizes());
}

/// Returns [K, 1, S, S]: the channel of each box's label.
at::Tensor gather_mask_logits(const at::Tensor& logits, const at::Tensor& labels) {
  const int64_t output_size = logits.size(2);
  return to_compute_dtype(logits.gather(
      1, labels.view({logits.size(0), 1, 1, 1}).expand({-1, 1, output_size, output_size})));
}

}  // namespace

at::Tensor compute_mask_loss(const at::Tensor& logits, const ProposalSample& sample,
                             const Targets& targets, const PreparedImages& images) {
  check_predictor_logits("mask", logits, sample.positive_boxes, targets.max_label + 1);
  const at::Tensor mask_logits =
      gather_mask_logits(logits, sample.labels.index_select(0, sample.positive_indices));
  const at::Tensor gt_masks = ops::crop_masks(targets.masks, images.resized, sample.positive_boxes,
                                              sample.matched_gt_indices, logits.size(2));
  return at::binary_cross_entropy_with_logits(mask_logits, gt_masks.unsqueeze(1), {}, {},
                                              at::Reduction::Sum)
      .div(std::max<int64_t>(mask_logits.numel(), 1));
}

at::Tensor compute_keypoint_loss(const at::Tensor& logits, const ProposalSample& sample,
                                 const Targets& targets) {
  constexpr int64_t kIgnoreIndex = -1;
  check_predictor_logits("keypoint", logits, sample.positive_boxes, 1);
  if (targets.keypoints.size(0) == 0) return to_compute_dtype(logits).sum();
  TORCH_CHECK_VALUE(targets.keypoints.size(1) == logits.size(1), "targets have ",
                    targets.keypoints.size(1), " keypoints but the model has ", logits.size(1));
  const int64_t output_size = logits.size(2);
  const at::Tensor gt_keypoints = targets.keypoints.index_select(0, sample.matched_gt_indices);
  const at::Tensor points = gt_keypoints.slice(2, 0, 2);
  const std::vector<at::Tensor> corners = sample.positive_boxes.values().unsqueeze(1).chunk(2, 2);
  const at::Tensor cells_per_pixel = corners[1].sub(corners[0]).reciprocal().mul(output_size);
  // A point on the right or bottom edge of its box belongs to the last cell of the heatmap.
  const at::Tensor heatmap_cells = points.sub(corners[0])
                                       .mul(cells_per_pixel)
                                       .floor()
                                       .masked_fill_(points.eq(corners[1]), output_size - 1);
  const at::Tensor is_valid = heatmap_cells.ge(0)
                                  .logical_and_(heatmap_cells.lt(output_size))
                                  .all(2)
                                  .logical_and_(gt_keypoints.select(2, 2).gt(0));
  const at::Tensor target_indices = heatmap_cells.select(2, 0)
                                        .add(heatmap_cells.select(2, 1), output_size)
                                        .where(is_valid, kIgnoreIndex)
                                        .to(at::kLong);
  return at::cross_entropy_loss(to_compute_dtype(logits).flatten(2).flatten(0, 1),
                                target_indices.flatten(), {}, at::Reduction::Sum, kIgnoreIndex)
      .div(is_valid.sum().clamp_min(1));
}

void add_masks(DetectionBatch& detections, const at::Tensor& logits) {
  check_predictor_logits("mask", logits, detections.box_batch(), detections.class_count);
  detections.box_masks = batch_invariant_sigmoid(gather_mask_logits(logits, detections.labels));
}

void add_keypoints(DetectionBatch& detections, const at::Tensor& logits) {
  check_predictor_logits("keypoint", logits, detections.box_batch(), 1);
  detections.keypoints = ops::decode_keypoints(logits, detections.boxes);
  detections.keypoint_scores = detections.keypoints.select(2, 2).clone();
  detections.keypoints.select(2, 2).fill_(1);
}

}  // namespace nopad::detection
