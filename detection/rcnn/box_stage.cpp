#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/smooth_l1_loss.h>

#include <ranges>

#include <nopad/detection/rcnn/box_stage.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/ops/roi.h>

namespace nopad::detection {
namespace {

void check_box_predictions(const at::Tensor& logits, const at::Tensor& deltas,
                           const BoxBatch& boxes) {
  const int64_t box_count = boxes.values().size(0);
  TORCH_CHECK_VALUE(
      logits.dim() == 2 && deltas.dim() == 2 && logits.size(0) == box_count &&
          deltas.size(0) == box_count && logits.size(1) > 0 && deltas.size(1) == 4 * logits.size(1),
      "the box predictor must return [", box_count, ", classes] scores and [", box_count,
      ", 4 * classes] deltas, got ", logits.sizes(), " and ", deltas.sizes());
}

/// Returns each image's `proposals` followed by its `gt_boxes`.
BoxBatch append_gt_boxes(const BoxBatch& proposals, const BoxBatch& gt_boxes) {
  if (proposals.size() == 0) return proposals;
  std::vector<at::Tensor> slices;
  std::vector<int64_t> offsets{0};
  for (const auto& [image_proposals, image_gt_boxes] :
       std::views::zip(proposals.unbind(), gt_boxes.unbind())) {
    slices.insert(slices.end(), {image_proposals, image_gt_boxes});
    offsets.push_back(offsets.back() + image_proposals.size(0) + image_gt_boxes.size(0));
  }
  return {at::cat(slices), std::move(offsets)};
}

}  // namespace

ProposalSample sample_proposals(const BoxBatch& proposals, const Targets& targets,
                                const at::Tensor& random_keys, const RcnnConfig& config) {
  const SamplerConfig& sampler = config.box_sampler;
  // Appending the ground truth guarantees positives, even while the RPN is untrained.
  const BoxBatch boxes = append_gt_boxes(proposals, targets.boxes);
  const at::Tensor matches =
      ops::match_boxes(boxes, targets.boxes, sampler.background_iou, sampler.foreground_iou,
                       /*allow_low_quality_matches=*/false);
  // The lookup table starts with [-1, 0], so kIgnored gets the label -1, and kBackground gets 0.
  static_assert(ops::kIgnored == -2 && ops::kBackground == -1);
  const at::Tensor labels = at::cat({at::arange(-1, 1, targets.labels.options()), targets.labels})
                                .index_select(0, matches.add(2));
  SampledBoxes sample =
      sample_boxes(labels.gt(0), labels.eq(0), random_keys, boxes.offsets(), sampler);
  const at::Tensor& sampled_indices = sample.selection.rows;
  const at::Tensor positive_box_indices = sampled_indices.index_select(0, sample.positive_indices);
  return {
      {boxes.values().index_select(0, sampled_indices), std::move(sample.selection.offsets)},
      labels.index_select(0, sampled_indices),
      sample.positive_indices,
      matches.index_select(0, positive_box_indices),
      {boxes.values().index_select(0, positive_box_indices), std::move(sample.positive_offsets)}};
}

at::Tensor pool_boxes(const std::vector<ImageBatch>& features, const BoxBatch& boxes,
                      const RcnnConfig::Pooler& pooler) {
  std::vector<ImageBatch> inputs;
  std::vector<double> scales;
  for (const auto& [level, stride] : std::views::zip(pooler.levels, pooler.strides)) {
    inputs.push_back(features.at(level));
    scales.push_back(1 / stride[0]);
  }
  // ROI align has one scale for both axes, so x is rescaled here if its stride differs.
  at::Tensor rois = boxes.values();
  if (const auto [stride_y, stride_x] = pooler.strides[0]; stride_y != stride_x) {
    rois = rois.clone();
    rois.slice(1, 0, 4, 2).mul_(stride_y / stride_x);
  }
  return ops::multi_scale_roi_align(inputs, boxes.with_values(rois), pooler.output_size, scales,
                                    {.sampling_ratio = pooler.sampling_ratio,
                                     .canonical_scale = pooler.canonical_scale,
                                     .canonical_level = pooler.canonical_level});
}

at::Tensor compute_regression_loss(const at::Tensor& deltas, const at::Tensor& reference_boxes,
                                   const at::Tensor& gt_boxes, const ops::BoxCoderConfig& coder) {
  return at::smooth_l1_loss(to_compute_dtype(deltas),
                            encode_boxes(reference_boxes, gt_boxes, coder), at::Reduction::Sum,
                            /*beta=*/1.0 / 9);
}

std::pair<at::Tensor, at::Tensor> compute_box_losses(const at::Tensor& logits,
                                                     const at::Tensor& deltas,
                                                     const ProposalSample& sample,
                                                     const Targets& targets,
                                                     const RcnnConfig& config) {
  check_box_predictions(logits, deltas, sample.boxes);
  const int64_t class_count = logits.size(1);
  check_labels(targets, class_count);
  const at::Tensor class_loss =
      at::cross_entropy_loss(to_compute_dtype(logits), sample.labels, {}, at::Reduction::Sum);
  // The box loss uses only deltas[positive, label], at flat index positive * class_count + label.
  const at::Tensor delta_indices = sample.labels.index_select(0, sample.positive_indices)
                                       .add(sample.positive_indices, class_count);
  const at::Tensor box_loss = compute_regression_loss(
      deltas.reshape({logits.numel(), 4}).index_select(0, delta_indices),
      sample.positive_boxes.values(),
      targets.boxes.values().index_select(0, sample.matched_gt_indices), config.box_coder);
  const int64_t sample_count = std::max<int64_t>(logits.size(0), 1);
  return {class_loss.div(sample_count), box_loss.div(sample_count)};
}

DetectionBatch select_detections(const at::Tensor& logits, const at::Tensor& deltas,
                                 const BoxBatch& proposals, const PreparedImages& images,
                                 const RcnnConfig& config) {
  constexpr double kMinBoxSize = 1e-2;
  check_box_predictions(logits, deltas, proposals);
  const int64_t class_count = logits.size(1);
  // Each proposal becomes one candidate for each class.
  const Candidates candidates{
      .labels = at::arange(class_count, logits.options().dtype(at::kLong)).repeat({logits.size(0)}),
      .scores = to_compute_dtype(logits).softmax(1).flatten(),
      .offsets = multiply_offsets(proposals.offsets(), class_count),
      .boxes = ops::decode_boxes(deltas.detach(), proposals, images.resized, config.box_coder)
                   .flatten(0, 1)};
  const at::Tensor is_valid =
      has_min_size(candidates.boxes, kMinBoxSize).logical_and_(candidates.labels.gt(0));
  const Candidates kept = apply_nms(candidates, config.selection, is_valid);
  check_finite_if_any_image_empty(kept.offsets, logits, deltas);
  return {kept, class_count};
}

}  // namespace nopad::detection
