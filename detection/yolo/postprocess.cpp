// A prediction is one anchor of one grid cell: an element of `ops::DecodedPredictions`.
#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <ranges>

#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/detection/yolo/postprocess.h>

namespace nopad::detection {
namespace {

/// The limit on each image's candidates for rotated NMS and for multi-label NMS.
constexpr int64_t kMaxNmsCandidates = 30'000;

/// Selects detections from a head's outputs.
class YoloSelector {
 public:
  YoloSelector(const YoloOutput& output, const YoloConfig& config)
      : output_(output), config_(config), options_(config.selection) {
    ops::YoloHeadOutputs head{output.boxes, output.class_logits, output.objectness, {}};
    if (config.task == YoloConfig::Task::kAngle) head.angles = output.auxiliary_values;
    predictions_ = ops::decode_yolo_head(head, config.make_decode_options());
    top_class_candidates_ = {{}, predictions_.labels, predictions_.scores, predictions_.offsets};
  }

  Candidates select_detections() const {
    Candidates selected;
    if (!options_.has_nms) {
      selected = attach_boxes(select_without_nms());
    } else if (config_.task == YoloConfig::Task::kAngle) {
      selected = select_with_rotated_nms();
    } else {
      selected = apply_nms(attach_boxes(options_.is_multi_label ? select_multi_label_candidates()
                                                                : top_class_candidates_),
                           options_);
    }
    check_finite_if_any_image_empty(selected.offsets, predictions_.scores, predictions_.boxes);
    if (config_.task == YoloConfig::Task::kMask)
      selected.auxiliary_values =
          gather_outputs(output_.auxiliary_values, selected.prediction_indices);
    if (config_.task == YoloConfig::Task::kKeypoints)
      selected.auxiliary_values = decode_keypoints(selected.prediction_indices);
    return selected;
  }

 private:
  /// Returns the raw values of `levels` at `prediction_indices`, as float32.
  at::Tensor gather_outputs(c10::ArrayRef<ImageBatch> levels,
                            const at::Tensor& prediction_indices) const {
    const at::Tensor head_output_indices =
        predictions_.head_output_indices.index_select(0, prediction_indices);
    if (!head_output_indices.is_cpu())
      return concat_head_levels(levels, config_)
          .index_select(0, head_output_indices)
          .to(at::kFloat);
    // On the CPU, copying all levels costs more than selecting from each one does.
    at::Tensor values;
    for (int64_t first_row = 0; const ImageBatch& level : levels) {
      const at::Tensor rows =
          level.values().reshape({-1, level.channels() / config_.anchors_per_cell()});
      const at::Tensor indices = head_output_indices.sub(first_row);
      const at::Tensor selected = rows.index_select(0, indices.clamp(0, rows.size(0) - 1));
      values = values.defined() ? selected.where(indices.ge(0).unsqueeze(1), values) : selected;
      first_row += rows.size(0);
    }
    return values.to(at::kFloat);
  }

  Candidates attach_boxes(Candidates candidates) const {
    candidates.boxes = predictions_.boxes;
    if (candidates.prediction_indices.defined())
      candidates.boxes = predictions_.boxes.index_select(0, candidates.prediction_indices);
    return candidates;
  }

  Candidates drop_low_scores(const Candidates& candidates) const {
    return candidates.filter(candidates.scores.gt(options_.score_threshold));
  }

  /// Returns the `limit` top predictions above the score threshold, ignoring `options_.labels`.
  Candidates select_confident_predictions(int64_t limit) const {
    return drop_low_scores(top_class_candidates_.select(
        select_top_scores(top_class_candidates_.scores, top_class_candidates_.offsets, limit,
                          get_always_keep_score(options_))));
  }

  /// Returns the top (prediction, class) pairs for multi-label NMS. Their scores are not
  /// thresholded.
  Candidates select_multi_label_candidates() const {
    const Candidates confident = select_confident_predictions(kMaxBoxes);
    at::Tensor scores = select_label_columns(
        batch_invariant_sigmoid(gather_outputs(output_.class_logits, confident.prediction_indices)),
        options_);
    if (!output_.objectness.empty())
      scores.mul_(batch_invariant_sigmoid(
          gather_outputs(output_.objectness, confident.prediction_indices)));
    Candidates pairs = select_top_pairs(scores, confident.offsets, kMaxNmsCandidates,
                                        get_always_keep_score(options_), options_);
    pairs.prediction_indices =
        confident.prediction_indices.index_select(0, pairs.prediction_indices);
    return pairs;
  }

  Candidates select_with_rotated_nms() const {
    const Candidates sorted =
        options_.is_multi_label
            ? select_multi_label_candidates()
            : select_top_candidates(top_class_candidates_, kMaxNmsCandidates, options_);
    const Candidates kept = sorted.filter(ops::rotated_fast_nms(
        predictions_.boxes.index_select(0, sorted.prediction_indices),
        options_.is_class_agnostic ? at::zeros_like(sorted.labels) : sorted.labels,
        sorted.scores.gt(options_.score_threshold), sorted.offsets, options_.nms_threshold));
    return attach_boxes(
        kept.select(select_top_scores(kept.scores, kept.offsets, options_.detections_per_image,
                                      get_always_keep_score(options_))));
  }

  Candidates select_without_nms() const {
    const int64_t limit = options_.detections_per_image;
    if (options_.is_class_agnostic)
      return drop_low_scores(select_top_candidates(top_class_candidates_, limit, options_));
    // Without a class filter, the top `limit` (prediction, class) pairs come from the top `limit`
    // predictions.
    const Candidates confident =
        select_confident_predictions(options_.labels.empty() ? limit : kMaxBoxes);
    const at::Tensor logits = select_label_columns(
        gather_outputs(output_.class_logits, confident.prediction_indices), options_);
    Candidates pairs = select_top_pairs(logits, confident.offsets, limit,
                                        get_always_keep_logit(options_), options_);
    pairs.prediction_indices =
        confident.prediction_indices.index_select(0, pairs.prediction_indices);
    pairs.scores = batch_invariant_sigmoid(pairs.scores);
    return drop_low_scores(pairs);
  }

  at::Tensor decode_keypoints(const at::Tensor& prediction_indices) const {
    const at::Tensor values = gather_outputs(output_.auxiliary_values, prediction_indices);
    at::Tensor keypoints =
        values.unflatten(1, {config_.keypoint_count, values.size(1) / config_.keypoint_count});
    // `grid_cells` is [detections, 1, 3]: the x index, y index and stride of each cell.
    const at::Tensor grid_cells =
        predictions_.grid_cells.index_select(0, prediction_indices).unsqueeze(1);
    keypoints.slice(2, 0, 2)
        .mul_(config_.keypoint_scale)
        .add_(grid_cells.slice(2, 0, 2).add(config_.keypoint_shift))
        .mul_(grid_cells.slice(2, 2));
    return keypoints;
  }

  const YoloOutput& output_;
  const YoloConfig& config_;
  const SelectionOptions& options_;
  ops::DecodedPredictions predictions_;
  Candidates top_class_candidates_;  // every anchor of every grid cell, with its top class
};

/// Returns the resize scale before rounding to pixels. Tiles use a different scale than
/// `transform` gives for their size, so on a mismatch the result is `resized` / `original`.
double recover_resize_scale(Size original, Size resized, const TransformConfig& transform) {
  const auto long_side = original.height > original.width ? &Size::height : &Size::width;
  const double scale = compute_resize_scale(original, transform.min_sizes.back(), transform);
  if (std::abs(scale * original.*long_side - resized.*long_side) <= 1) return scale;
  return 1.0 * resized.*long_side / original.*long_side;
}

}  // namespace

at::Tensor concat_head_levels(c10::ArrayRef<ImageBatch> levels, const YoloConfig& config) {
  std::vector<at::Tensor> values;
  for (const ImageBatch& level : levels) values.push_back(level.values());
  return at::cat(values).reshape({-1, levels[0].channels() / config.anchors_per_cell()});
}

Candidates select_yolo_detections(const YoloOutput& output, const YoloConfig& config) {
  for (const auto& [level, auxiliary_values] : std::views::enumerate(output.auxiliary_values)) {
    TORCH_CHECK_VALUE(auxiliary_values.layout() == output.boxes.at(level).layout(),
                      "the output \"extras\" of level ", level,
                      " must have the sizes of the boxes, ", output.boxes[level], ", got ",
                      auxiliary_values);
  }
  return YoloSelector(output, config).select_detections();
}

Letterbox compute_letterbox(const PreparedImages& images, const YoloConfig& config) {
  // YOLOX does not clip its boxes, and no model clips rotated ones.
  Letterbox letterbox{.scales_and_offsets = {},
                      .clips_to_image = config.box_encoding != BoxEncoding::kOffsets &&
                                        config.task != YoloConfig::Task::kAngle};
  const double leading_pad_ratio = config.transform.letterbox.is_centered ? 0.5 : 0;
  for (const auto& [original, resized, padded] :
       std::views::zip(images.original.sizes(), images.resized.sizes(), images.padded.sizes())) {
    if (config.box_encoding == BoxEncoding::kDistances) {
      letterbox.scales_and_offsets.append_range(
          std::array{1.0 * resized.width / original.width, 1.0 * resized.height / original.height,
                     std::floor(leading_pad_ratio * (padded.width - resized.width)),
                     std::floor(leading_pad_ratio * (padded.height - resized.height))});
    } else {  // YOLOv5 and YOLOX use the unrounded scale for both axes
      const double scale = recover_resize_scale(original, resized, config.transform);
      letterbox.scales_and_offsets.append_range(
          std::array{scale, scale, leading_pad_ratio * (padded.width - original.width * scale),
                     leading_pad_ratio * (padded.height - original.height * scale)});
    }
  }
  return letterbox;
}

DetectionBatch make_yolo_detections(const Candidates& selected, const PreparedImages& images,
                                    const YoloConfig& config, int64_t class_count) {
  DetectionBatch detections(selected, class_count);
  if (config.task == YoloConfig::Task::kAngle) detections.rotated_boxes = selected.boxes;
  if (config.task == YoloConfig::Task::kKeypoints) {
    constexpr double kVisibleLogit = 10;  // the score if the head predicts no visibility
    const at::Tensor& keypoints = selected.auxiliary_values;
    detections.keypoints = keypoints;
    detections.keypoint_scores = keypoints.size(2) > 2
                                     ? keypoints.select(2, 2).clone()
                                     : at::full_like(keypoints.select(2, 0), kVisibleLogit);
  }
  return rescale_to_original(std::move(detections), images, compute_letterbox(images, config));
}

}  // namespace nopad::detection
