// Shapes: P positives (predictions assigned to objects). Every object has the same number of
// positives, padded with entries of weight 0.
#include <ATen/ops/arange.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/softplus.h>
#include <c10/core/GradMode.h>

#include <ranges>

#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/yolo/losses.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

constexpr int64_t kPositivesPerObject = 10;
constexpr double kScoreLossWeight = 0.25, kGiouLossWeight = 2, kDistanceLossWeight = 0.5;

/// Shifts `boxes` by the left and top padding, if the letterbox centers the resized images.
BoxBatch shift_to_padded_input(const BoxBatch& boxes, const PreparedImages& images,
                               const YoloConfig& config) {
  if (!config.transform.letterbox.is_centered) return boxes;
  std::vector<double> shifts;
  for (const auto& [padded, resized] :
       std::views::zip(images.padded.sizes(), images.resized.sizes())) {
    const int64_t x = (padded.width - resized.width) / 2, y = (padded.height - resized.height) / 2;
    shifts.append_range(std::array{x, y, x, y});
  }
  const at::Tensor& values = boxes.values();
  return boxes.with_values(
      values.add(broadcast_to_boxes(shifts, 4, boxes.offsets(), values.options())));
}

/// The predictions that are assigned to objects, and their targets.
struct YoloPositives {
  at::Tensor head_output_indices;  // [P]: indices into the result of `concat_head_levels`
  at::Tensor weights;   // [P]: the target scores, which also weight the losses; 0 for padding
  at::Tensor labels;    // [P]
  at::Tensor strides;   // [P, 1]
  at::Tensor gt_boxes;  // [P, 4], in units of the stride, relative to the cell's top left
};

YoloPositives assign_yolo_positives(const YoloOutput& output, const at::Tensor& logits,
                                    const std::optional<at::Tensor>& objectness,
                                    const BoxBatch& boxes, const at::Tensor& labels,
                                    const YoloConfig& config) {
  const c10::NoGradGuard no_grad;
  ops::YoloDecodeOptions options = config.make_decode_options();
  options.score_threshold = 0;
  const ops::DecodedPredictions predictions =
      ops::decode_yolo_head({output.boxes, output.class_logits, output.objectness, {}}, options);
  // Without NMS, a second prediction of the same object would be a false positive.
  const int64_t positives_per_object = config.selection.has_nms ? kPositivesPerObject : 1;
  const auto [assigned_indices, weights] = ops::assign_targets(
      predictions, logits, objectness, boxes, labels, options, positives_per_object);
  const at::Tensor indices = assigned_indices.flatten();
  const at::Tensor grid_cells = predictions.grid_cells.index_select(0, indices).to(logits.dtype());
  const at::Tensor strides = grid_cells.slice(1, 2);
  const at::Tensor gt_boxes =
      boxes.values().to(logits.dtype()).repeat_interleave(positives_per_object, 0);
  return {predictions.head_output_indices.index_select(0, indices),
          weights.flatten().to(logits.dtype()), labels.repeat_interleave(positives_per_object, 0),
          strides, gt_boxes.div(strides).sub(grid_cells.slice(1, 0, 2).repeat({1, 2}))};
}

/// Returns [P, 2]: the width and the height of each positive's anchor, in grid cells.
at::Tensor gather_anchor_sizes(const YoloPositives& positives, const YoloOutput& output,
                               const YoloConfig& config) {
  const int64_t anchor_count = config.anchors_per_cell();
  std::vector<int64_t> level_ends;
  for (int64_t end = 0; const ImageBatch& level : output.boxes) {
    end += level.layout().pixels() * anchor_count;
    level_ends.push_back(end);
  }
  const at::Tensor& indices = positives.head_output_indices;
  const at::Tensor levels = at::searchsorted(copy_to_device(level_ends, indices.device()), indices,
                                             /*out_int32=*/false, /*right=*/true);
  return copy_to_device(config.make_decode_options().anchors, indices.device())
      .to(positives.gt_boxes.dtype())
      .view({-1, 2})
      .index_select(0, levels.mul(anchor_count).add(indices.remainder(anchor_count)))
      .div(positives.strides);
}

/// These convert between boxes [P, 4] and (left, top, right, bottom) distances from the center of
/// the grid cell, (0.5, 0.5).
at::Tensor boxes_to_distances(const at::Tensor& boxes) {
  return at::cat({boxes.slice(1, 0, 2).neg().add(0.5), boxes.slice(1, 2).sub(0.5)}, 1);
}
at::Tensor distances_to_boxes(const at::Tensor& distances) {
  return at::cat({distances.slice(1, 0, 2).neg().add(0.5), distances.slice(1, 2).add(0.5)}, 1);
}

struct DecodedPositives {
  at::Tensor boxes;              // [P, 4]
  at::Tensor distance_losses{};  // [P]; defined only for a head that predicts distances
};

DecodedPositives decode_distances(const at::Tensor& predictions, const at::Tensor& gt_boxes) {
  const int64_t bin_count = predictions.size(1) / 4;
  const at::Tensor gt_distances = boxes_to_distances(gt_boxes);
  if (bin_count == 1) {
    // An inverted box is clamped to zero size, and then gets a gradient only from the L1 loss.
    const std::vector<at::Tensor> corners = distances_to_boxes(predictions).chunk(2, 1);
    return {at::cat({corners[0], corners[1].maximum(corners[0])}, 1),
            predictions.sub(gt_distances).abs().sum(1).div(gt_distances.sum(1).clamp_min(1))};
  }
  // Distribution focal loss (Li et al., 2020): the target is split between its two nearest bins.
  const at::Tensor log_probabilities = predictions.unflatten(1, {4, bin_count}).log_softmax(2);
  const at::Tensor bins = at::arange(bin_count, predictions.options());
  const at::Tensor bin_weights =
      gt_distances.clamp(0, bin_count - 1).unsqueeze(2).sub(bins).abs().neg().add(1).relu();
  return {distances_to_boxes(log_probabilities.exp().mul(bins).sum(2)),
          log_probabilities.mul(bin_weights).sum(2).mean(1).neg()};
}

/// Decodes the boxes of the positives as `ops::decode_yolo_head` does, but with a gradient.
DecodedPositives decode_positives(const YoloOutput& output, const YoloPositives& positives,
                                  const YoloConfig& config) {
  constexpr double kMaxLogBoxSize = 10;
  const at::Tensor predictions = to_compute_dtype(concat_head_levels(output.boxes, config))
                                     .index_select(0, positives.head_output_indices);
  if (config.box_encoding == BoxEncoding::kDistances)
    return decode_distances(predictions, positives.gt_boxes);
  if (config.box_encoding == BoxEncoding::kOffsets) {
    const at::Tensor sizes = predictions.slice(1, 2).clamp_max(kMaxLogBoxSize).exp();
    return {convert_to_corners(predictions.slice(1, 0, 2), sizes)};
  }
  const std::vector<at::Tensor> xy_wh = predictions.sigmoid().mul(2).chunk(2, 1);
  const at::Tensor sizes = xy_wh[1].square().mul(gather_anchor_sizes(positives, output, config));
  return {convert_to_corners(xy_wh[0].sub(0.5), sizes)};
}

/// Returns the summed BCE of `logits`, whose target is `targets` at flat `indices` and 0 elsewhere.
at::Tensor compute_sparse_target_bce(const at::Tensor& logits, const at::Tensor& indices,
                                     const at::Tensor& targets) {
  return at::softplus(logits).sum().sub(
      logits.flatten().index_select(0, indices).mul(targets).sum());
}

}  // namespace

NamedLosses compute_yolo_losses(const YoloOutput& output, const Targets& targets,
                                const PreparedImages& images, const YoloConfig& config) {
  const at::Tensor logits = to_compute_dtype(concat_head_levels(output.class_logits, config));
  const int64_t class_count = logits.size(1);
  check_labels(targets, class_count);
  std::optional<at::Tensor> objectness;
  if (!output.objectness.empty())
    objectness = to_compute_dtype(concat_head_levels(output.objectness, config));
  const BoxBatch gt_boxes = shift_to_padded_input(targets.boxes, images, config);
  const YoloPositives positives =
      assign_yolo_positives(output, logits, objectness, gt_boxes, targets.labels, config);
  const at::Tensor &indices = positives.head_output_indices, &weights = positives.weights;
  NamedLosses losses;
  const auto add_loss = [&](const char* name, double weight, const at::Tensor& sum) {
    losses.emplace_back(name, sum.mul(weight / std::max<double>(targets.labels.numel(), 1)));
  };
  if (objectness) {
    // Objectness separates objects from the background, so only positives have a class loss.
    add_loss("objectness", kScoreLossWeight,
             compute_sparse_target_bce(*objectness, indices, weights));
    const at::Tensor one_hot =
        positives.labels.unsqueeze(1).eq(at::arange(class_count, positives.labels.options()));
    const at::Tensor class_losses = at::binary_cross_entropy_with_logits(
        logits.index_select(0, indices), one_hot.to(logits.dtype()), {}, {}, at::Reduction::None);
    add_loss("classification", kScoreLossWeight, class_losses.sum(1).mul(weights).sum());
  } else {
    add_loss(
        "classification", kScoreLossWeight,
        compute_sparse_target_bce(logits, indices.mul(class_count).add(positives.labels), weights));
  }
  const auto [boxes, distance_losses] = decode_positives(output, positives, config);
  add_loss("bbox_regression", kGiouLossWeight,
           compute_giou_loss(boxes, positives.gt_boxes).mul(weights).sum());
  if (distance_losses.defined())
    add_loss("bbox_distances", kDistanceLossWeight, distance_losses.mul(weights).sum());
  return losses;
}

}  // namespace nopad::detection
