// Shapes: T anchors in the batch, P of which are positive; L classes.
#include <ATen/ops/arange.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/smooth_l1_loss.h>

#include <nopad/detection/dense/losses.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {
namespace {

/// Each anchor's predictions, with the ground truth that is matched to it.
struct MatchedAnchors {
  /// `matched_gt_indices` [T] is each anchor's ground-truth box, or is negative if unmatched.
  MatchedAnchors(const DenseOutput& output, const Targets& targets,
                 const at::Tensor& matched_gt_indices)
      : logits(to_compute_dtype(flatten_by_anchor(output.logits, output.class_count))),
        positive_indices(matched_gt_indices.ge(0).nonzero().squeeze(1)),
        deltas(to_compute_dtype(
            flatten_by_anchor(output.deltas, 4).index_select(0, positive_indices))),
        anchors(output.anchors.boxes.values().index_select(0, positive_indices)),
        loss_divisor(std::max<int64_t>(positive_indices.numel(), 1)) {
    const at::Tensor gt_indices = matched_gt_indices.index_select(0, positive_indices);
    gt_boxes = targets.boxes.values().index_select(0, gt_indices);
    labels = matched_gt_indices.new_full(matched_gt_indices.sizes(), -1)
                 .index_copy_(0, positive_indices, targets.labels.index_select(0, gt_indices));
  }

  at::Tensor logits;                     // [T, L]
  at::Tensor labels;                     // [T]; -1 unless the anchor is positive
  at::Tensor positive_indices;           // [P]: the indices of the positive anchors
  at::Tensor deltas, anchors, gt_boxes;  // [P, 4]
  int64_t loss_divisor;                  // max(P, 1)
};

/// Returns [T]: the sigmoid focal loss with a gamma of 2, summed over the classes.
at::Tensor compute_focal_loss(const MatchedAnchors& matched) {
  constexpr double kAlpha = 0.25;
  const at::Tensor& logits = matched.logits;
  const at::Tensor one_hot = matched.labels.unsqueeze(1)
                                 .eq(at::arange(logits.size(1), matched.labels.options()))
                                 .to(logits.scalar_type());
  const at::Tensor cross_entropy =
      at::binary_cross_entropy_with_logits(logits, one_hot, {}, {}, at::Reduction::None);
  const at::Tensor probability_error = logits.sigmoid().sub(one_hot);
  return cross_entropy.mul(probability_error.square())
      .mul(one_hot.mul(2 * kAlpha - 1).add_(1 - kAlpha))
      .sum(1);
}

/// Computes `ops::decode_boxes` for the positives, with a gradient and without clipping.
at::Tensor decode_positive_boxes(const MatchedAnchors& matched, const ops::BoxCoderConfig& coder) {
  const at::Tensor weights =
      copy_to_device(c10::ArrayRef<double>(coder.weights), matched.deltas.device());
  const at::Tensor deltas = matched.deltas.div(weights.to(matched.deltas.dtype()));
  const std::vector<at::Tensor> corners = matched.anchors.chunk(2, 1);
  const at::Tensor sizes = corners[1].sub(corners[0]);
  const at::Tensor centers = deltas.slice(1, 0, 2).add(0.5).mul(sizes).add(corners[0]);
  return convert_to_corners(centers,
                            deltas.slice(1, 2).clamp_max(coder.max_log_ratio).exp().mul(sizes));
}

/// Returns [P]: the smooth L1 loss of the deltas, which is the L1 loss if `beta` is 0.
at::Tensor compute_delta_loss(const MatchedAnchors& matched, const ops::BoxCoderConfig& coder,
                              double beta) {
  const at::Tensor target_deltas = encode_boxes(matched.anchors, matched.gt_boxes, coder);
  return at::smooth_l1_loss(matched.deltas, target_deltas, at::Reduction::None, beta).sum(1);
}

at::Tensor compute_retinanet_box_loss(const MatchedAnchors& matched, const DenseConfig& config) {
  if (config.box_loss == "l1") return compute_delta_loss(matched, config.box_coder, 0);
  if (config.box_loss == "smooth_l1") return compute_delta_loss(matched, config.box_coder, 1);
  TORCH_CHECK_VALUE(config.box_loss == "giou", "head.box_loss must be l1, smooth_l1 or giou, got ",
                    config.box_loss);
  return compute_giou_loss(decode_positive_boxes(matched, config.box_coder), matched.gt_boxes);
}

NamedLosses compute_retinanet_losses(const DenseOutput& output, const Targets& targets,
                                     const DenseConfig& config) {
  const BoxBatch& anchors = output.anchors.boxes;
  const at::Tensor matched_gt_indices =
      ops::match_boxes(anchors, targets.boxes, config.background_iou, config.foreground_iou,
                       /*allow_low_quality_matches=*/true);
  const MatchedAnchors matched(output, targets, matched_gt_indices);
  const at::Tensor box_losses = compute_retinanet_box_loss(matched, config);
  // Each image's loss is divided by its own number of positives, and the images are averaged.
  const at::Tensor is_positive = matched_gt_indices.ge(0).to(matched.logits.dtype()).unsqueeze(1);
  const at::Tensor positive_counts = ops::segment_sums(is_positive, anchors.offsets());
  const at::Tensor image_weights = positive_counts.clamp_min(1).mul(anchors.size()).reciprocal();
  const at::Tensor weights =
      ops::segment_broadcast(image_weights.to(is_positive.dtype()), anchors.offsets())
          .squeeze(1)
          .masked_fill_(matched_gt_indices.eq(ops::kIgnored), 0);
  return {
      {"classification", compute_focal_loss(matched).mul(weights).sum()},
      {"bbox_regression", box_losses.mul(weights.index_select(0, matched.positive_indices)).sum()}};
}

NamedLosses compute_fcos_losses(const DenseOutput& output, const Targets& targets,
                                const DenseConfig& config) {
  const MatchedAnchors matched(
      output, targets,
      ops::match_anchor_centers(output.anchors.boxes, output.anchors.level_offsets, targets.boxes,
                                config.center_sampling_radius));
  const std::vector<at::Tensor> corners = matched.gt_boxes.chunk(2, 1);
  const at::Tensor centers =
      matched.anchors.slice(1, 0, 2).add(matched.anchors.slice(1, 2)).mul(0.5);
  const at::Tensor left_top = centers.sub(corners[0]), right_bottom = corners[1].sub(centers);
  const at::Tensor gt_centerness =
      left_top.minimum(right_bottom).div(left_top.maximum(right_bottom)).prod(1).sqrt();
  const at::Tensor centerness = to_compute_dtype(
      flatten_by_anchor(output.centerness, 1).index_select(0, matched.positive_indices));
  const at::Tensor boxes = decode_fcos_boxes(matched.deltas, matched.anchors);
  return {{"classification", compute_focal_loss(matched).sum().div(matched.loss_divisor)},
          {"bbox_regression",
           compute_giou_loss(boxes, matched.gt_boxes).sum().div(matched.loss_divisor)},
          {"bbox_ctrness", at::binary_cross_entropy_with_logits(
                               centerness.squeeze(1), gt_centerness, {}, {}, at::Reduction::Sum)
                               .div(matched.loss_divisor)}};
}

/// Returns [T]: the rank of each anchor within its image, by descending `scores`.
at::Tensor compute_anchor_ranks(const at::Tensor& scores, c10::IntArrayRef offsets) {
  const at::Tensor order = ops::segment_topk(scores, offsets, scores.numel()).rows;
  const std::vector<double> image_starts(offsets.begin(), offsets.end() - 1);
  const at::TensorOptions options = scores.options().dtype(at::kDouble);
  const at::Tensor ranks =
      at::arange(scores.numel(), options)
          .sub_(broadcast_to_boxes(image_starts, 1, offsets, options).squeeze(1));
  return ranks.new_empty(ranks.sizes()).index_copy_(0, order, ranks);
}

NamedLosses compute_ssd_losses(const DenseOutput& output, const Targets& targets,
                               const DenseConfig& config) {
  const BoxBatch& anchors = output.anchors.boxes;
  at::Tensor matched_gt_indices =
      ops::match_boxes(anchors, targets.boxes, config.foreground_iou, config.foreground_iou,
                       /*allow_low_quality_matches=*/false);
  // Each target is also matched to its highest-IoU anchor. A shared anchor gets the last target.
  const at::Tensor best_anchors =
      ops::match_boxes(targets.boxes, anchors, 0, 0, /*allow_low_quality_matches=*/false);
  matched_gt_indices.scatter_reduce_(0, best_anchors,
                                     at::arange(best_anchors.numel(), best_anchors.options()),
                                     "amax", /*include_self=*/false);
  const MatchedAnchors matched(output, targets, matched_gt_indices);
  const at::Tensor class_losses =
      at::cross_entropy_loss(matched.logits, matched.labels.clamp_min(0), {}, at::Reduction::None);
  // Hard negative mining: only the background anchors with the highest losses contribute.
  const at::Tensor is_positive = matched.labels.gt(0);
  const at::Tensor negative_counts =
      ops::segment_sums(is_positive.to(at::kFloat).unsqueeze(1), anchors.offsets())
          .to(at::kFloat)
          .mul(config.negatives_per_positive);
  const at::Tensor negative_losses = class_losses.detach().masked_fill(is_positive, -HUGE_VAL);
  const at::Tensor is_hard_negative =
      compute_anchor_ranks(negative_losses, anchors.offsets())
          .lt(ops::segment_broadcast(negative_counts, anchors.offsets()).squeeze(1));
  const at::Tensor weights = is_positive.to(class_losses.dtype()).add_(is_hard_negative);
  const at::Tensor box_losses = compute_delta_loss(matched, config.box_coder, 1);
  return {{"bbox_regression", box_losses.sum().div(matched.loss_divisor)},
          {"classification", class_losses.mul(weights).sum().div(matched.loss_divisor)}};
}

}  // namespace

NamedLosses compute_dense_losses(const DenseOutput& output, const Targets& targets,
                                 const DenseConfig& config) {
  check_labels(targets, output.class_count);
  if (config.is_fcos()) return compute_fcos_losses(output, targets, config);
  if (config.is_ssd()) return compute_ssd_losses(output, targets, config);
  return compute_retinanet_losses(output, targets, config);
}

}  // namespace nopad::detection
