// The post-processing steps that all detectors share: the class filter, top-k and NMS.
// Shapes: R predictions (anchors, grid cells or queries) and K candidates in the batch; L classes.
#pragma once

#include <nopad/detection/stages/config.h>

namespace nopad::detection {

/// (prediction, class) pairs, grouped by image. Fields that a step does not need are undefined.
struct Candidates {
  at::Tensor prediction_indices{};  // [K]; undefined means arange(K)
  at::Tensor labels{}, scores{};    // [K]
  std::vector<int64_t> offsets{};   // [images + 1]: start index of each image
  at::Tensor boxes{};               // [K, 4], or [K, 5] if they are rotated
  at::Tensor auxiliary_values{};    // [K, ...]: box deltas, mask coefficients or keypoints

  /// Returns the candidates at the indices `selection.rows`.
  Candidates select(ops::Selection selection) const;
  /// Returns the candidates for which `mask` [K] is true. Synchronizes with the device once.
  Candidates filter(const at::Tensor& mask) const;
};

/// Returns `offsets * factor`: the start index of each image after repeat_interleave(factor).
std::vector<int64_t> multiply_offsets(std::vector<int64_t> offsets, int64_t factor);

/// Returns the indices where `mask` is true, plus the first `leading_count` of each image.
/// Synchronizes with the device once.
ops::Selection select_masked_indices(const at::Tensor& mask, c10::IntArrayRef offsets,
                                     int64_t leading_count = 0);

/// Returns the columns of `values` [R, L] that `options.labels` selects.
at::Tensor select_label_columns(const at::Tensor& values, const SelectionOptions& options);

/// These return the score, or its logit, at or above which top-k limits do not drop a candidate.
std::optional<double> get_always_keep_score(const SelectionOptions& options);
std::optional<double> get_always_keep_logit(const SelectionOptions& options);

/// Returns the indices of the top `limit` scores in each range of `offsets`, descending. If set,
/// `always_keep_score` adds all scores at or above it, and costs two device synchronizations.
ops::Selection select_top_scores(const at::Tensor& scores, c10::IntArrayRef offsets, int64_t limit,
                                 std::optional<double> always_keep_score);

/// Applies `select_top_scores` to candidates. A candidate whose label is not in a non-empty
/// `options.labels` gets a negative score, so that it ranks last.
Candidates select_top_candidates(Candidates candidates, int64_t limit,
                                 const SelectionOptions& options);

/// Applies `select_top_scores` to all (prediction, class) pairs. `scores` [R, selected labels] is
/// the result of `select_label_columns`, and may hold logits.
Candidates select_top_pairs(const at::Tensor& scores, const std::vector<int64_t>& offsets,
                            int64_t limit, std::optional<double> always_keep_score,
                            const SelectionOptions& options);

/// Applies the class filter, the score threshold, NMS and `detections_per_image`. Candidates for
/// which `is_valid` is false are dropped first.
Candidates apply_nms(const Candidates& candidates, const SelectionOptions& options,
                     const std::optional<at::Tensor>& is_valid = {});

}  // namespace nopad::detection
