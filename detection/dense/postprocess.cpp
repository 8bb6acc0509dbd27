// RetinaNet, FCOS and SSD post-processing.
// In Candidates, `prediction_indices` index anchors and `auxiliary_values` are box deltas.
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <ranges>

#include <nopad/detection/dense/postprocess.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

/// Returns the top candidates of `level`, with indices into only that level's anchors. The
/// logits are read in place: there are millions, and a copy would cost more than the top-k.
Candidates select_level_candidates(const DenseOutput& output, size_t level,
                                   const DenseConfig& config) {
  const ImageBatch& logits = output.logits[level];
  const SelectionOptions& options = config.selection;
  // Candidates are ranked by their logit or, in FCOS, by the square of their score.
  at::Tensor ranking_scores = select_label_columns(
      to_compute_dtype(logits.values()).reshape({-1, output.class_count}), options);
  std::optional<double> always_keep_threshold = get_always_keep_logit(options);
  if (config.is_fcos()) {
    const at::Tensor centerness = to_compute_dtype(output.centerness[level].values());
    ranking_scores = batch_invariant_sigmoid(ranking_scores)
                         .mul_(batch_invariant_sigmoid(centerness.reshape({-1, 1})));
    always_keep_threshold =
        get_always_keep_score(options).transform([](double score) { return score * score; });
  }
  const int64_t anchors_per_cell = logits.channels() / output.class_count;
  Candidates topk = select_top_pairs(ranking_scores,
                                     multiply_offsets(logits.layout().offsets(), anchors_per_cell),
                                     config.topk_candidates, always_keep_threshold, options);
  topk.scores = config.is_fcos() ? topk.scores.sqrt() : batch_invariant_sigmoid(topk.scores);
  topk.auxiliary_values =
      output.deltas[level].values().reshape({-1, 4}).index_select(0, topk.prediction_indices);
  return topk;
}

Candidates select_candidates_per_level(const DenseOutput& output, const DenseConfig& config) {
  const size_t level_count = config.levels.size();
  std::vector<Candidates> levels;
  std::vector<int64_t> level_starts{0};
  for (size_t level = 0; level < level_count; ++level) {
    levels.push_back(select_level_candidates(output, level, config));
    level_starts.push_back(level_starts.back() + levels.back().offsets.back());
  }
  // Candidates are regrouped by image. `index_shifts` converts per-level to batch anchor indices.
  std::vector<int64_t> order_by_image, index_shifts, offsets{0};
  for (int64_t image = 0; image < output.anchors.boxes.size(); ++image) {
    for (size_t level = 0; level < level_count; ++level) {
      const int64_t first_anchor_in_level =
          output.logits[level].layout().offsets()[image] * std::ssize(config.levels[level].anchors);
      order_by_image.append_range(
          std::views::iota(level_starts[level] + levels[level].offsets[image],
                           level_starts[level] + levels[level].offsets[image + 1]));
      index_shifts.resize(
          order_by_image.size(),
          output.anchors.level_offsets[image * level_count + level] - first_anchor_in_level);
    }
    offsets.push_back(std::ssize(order_by_image));
  }
  const auto concat_field = [&](at::Tensor Candidates::* field) {
    return at::cat(levels | std::views::transform(field) | std::ranges::to<std::vector>());
  };
  const Candidates level_major{.prediction_indices = concat_field(&Candidates::prediction_indices),
                               .labels = concat_field(&Candidates::labels),
                               .scores = concat_field(&Candidates::scores),
                               .auxiliary_values = concat_field(&Candidates::auxiliary_values)};
  const c10::Device device = level_major.prediction_indices.device();
  Candidates image_major =
      level_major.select({copy_to_device(order_by_image, device), std::move(offsets)});
  image_major.prediction_indices.add_(copy_to_device(index_shifts, device));
  return image_major;
}

Candidates select_candidates_per_class(const DenseOutput& output, const DenseConfig& config) {
  const std::vector<int64_t>& image_offsets = output.anchors.boxes.offsets();
  const int64_t image_count = output.anchors.boxes.size(), anchor_count = image_offsets.back();
  const at::Tensor logits = to_compute_dtype(flatten_by_anchor(output.logits, output.class_count));
  // `scores` is [classes - 1, anchors], flattened. Each (class, image) pair is one top-k segment.
  const at::Tensor scores = logits.softmax(1).slice(1, 1).t().flatten();
  std::vector<int64_t> segment_offsets{0};
  for (int64_t class_index = 0; class_index < output.class_count - 1; ++class_index) {
    for (const int64_t end : image_offsets | std::views::drop(1))
      segment_offsets.push_back(class_index * anchor_count + end);
  }
  const ops::Selection topk = select_top_scores(scores, segment_offsets, config.topk_candidates,
                                                get_always_keep_score(config.selection));
  std::vector<int64_t> order_by_image, offsets{0};
  for (int64_t image = 0; image < image_count; ++image) {
    for (size_t pair_index = image; pair_index + 1 < topk.offsets.size(); pair_index += image_count)
      order_by_image.append_range(
          std::views::iota(topk.offsets[pair_index], topk.offsets[pair_index + 1]));
    offsets.push_back(std::ssize(order_by_image));
  }
  const at::Tensor indices =
      topk.rows.index_select(0, copy_to_device(order_by_image, scores.device()));
  const int64_t divisor = std::max<int64_t>(anchor_count, 1);
  const at::Tensor anchor_indices = indices.remainder(divisor);
  return {.prediction_indices = anchor_indices,
          .labels = indices.div(divisor, "floor").add_(1),
          .scores = scores.index_select(0, indices),
          .offsets = std::move(offsets),
          .auxiliary_values = flatten_by_anchor(output.deltas, 4).index_select(0, anchor_indices)};
}

}  // namespace

DetectionBatch select_dense_detections(const DenseOutput& output, const PreparedImages& images,
                                       const DenseConfig& config) {
  const c10::NoGradGuard no_grad;
  Candidates candidates = config.is_ssd() ? select_candidates_per_class(output, config)
                                          : select_candidates_per_level(output, config);
  const at::Tensor deltas = std::exchange(candidates.auxiliary_values, {});
  const at::Tensor anchor_indices = std::exchange(candidates.prediction_indices, {});
  const BoxBatch anchors(output.anchors.boxes.values().index_select(0, anchor_indices),
                         candidates.offsets);
  if (config.is_fcos()) {
    const at::Tensor boxes = decode_fcos_boxes(to_compute_dtype(deltas), anchors.values());
    const at::Tensor sizes =
        broadcast_image_sizes(images.resized, anchors.offsets(), boxes.options());
    candidates.boxes = boxes.unflatten(1, {2, 2}).clamp_min(0).minimum(sizes).flatten(1);
  } else {
    candidates.boxes =
        ops::decode_boxes(deltas, anchors, images.resized, config.box_coder).squeeze(1);
  }
  const Candidates kept = apply_nms(candidates, config.selection);
  check_finite_if_any_image_empty(kept.offsets, candidates.scores, deltas);
  return {kept, output.class_count};
}

}  // namespace nopad::detection
