#include <ATen/ops/isin.h>
#include <c10/util/FunctionRef.h>

#include <cmath>
#include <ranges>

#include <nopad/detection/stages/selection.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

/// Keeps the top `limit` indices of each offset range, plus those with scores >=
/// `always_keep_score`. `select_top(count)` must return at most `count` indices of each range, by
/// descending score.
ops::Selection select_top_with_exemptions(const at::Tensor& scores, int64_t limit,
                                          std::optional<double> always_keep_score,
                                          c10::function_ref<ops::Selection(int64_t)> select_top) {
  if (!always_keep_score) return select_top(limit);
  const at::Tensor is_always_kept = scores.ge(*always_keep_score);
  const int64_t always_kept_count = std::min(is_always_kept.sum().item<int64_t>(), kMaxBoxes);
  const ops::Selection topk = select_top(std::max(limit, always_kept_count));
  ops::Selection kept =
      select_masked_indices(is_always_kept.index_select(0, topk.rows), topk.offsets, limit);
  return {topk.rows.index_select(0, kept.rows), std::move(kept.offsets)};
}

/// Returns the candidates' scores, made negative where `options.labels` excludes the label.
at::Tensor penalize_excluded_labels(const Candidates& candidates, const SelectionOptions& options) {
  if (options.labels.empty()) return candidates.scores;
  const at::Tensor is_excluded =
      at::isin(candidates.labels, copy_to_device(options.labels, candidates.labels.device()),
               /*assume_unique=*/false, /*invert=*/true);
  // Unlike masked_fill, a subtraction preserves NaN, which the callers report.
  return candidates.scores.sub(is_excluded.to(candidates.scores.scalar_type()), /*alpha=*/2);
}

}  // namespace

Candidates Candidates::select(ops::Selection selection) const {
  const auto gather = [&](const at::Tensor& field) {
    return field.defined() ? field.index_select(0, selection.rows) : field;
  };
  const at::Tensor selected_indices =
      prediction_indices.defined() ? gather(prediction_indices) : selection.rows;
  return {selected_indices, gather(labels),          gather(scores), std::move(selection.offsets),
          gather(boxes),    gather(auxiliary_values)};
}

Candidates Candidates::filter(const at::Tensor& mask) const {
  return select(select_masked_indices(mask, offsets));
}

std::vector<int64_t> multiply_offsets(std::vector<int64_t> offsets, int64_t factor) {
  for (int64_t& offset : offsets) offset *= factor;
  return offsets;
}

ops::Selection select_masked_indices(const at::Tensor& mask, c10::IntArrayRef offsets,
                                     int64_t leading_count) {
  const at::Tensor host_mask = mask.cpu().contiguous();
  const auto* is_selected = host_mask.const_data_ptr<bool>();
  std::vector<int64_t> indices, selected_offsets{0};
  for (const auto [begin, end] : std::views::pairwise(offsets)) {
    for (int64_t index = begin; index < end; ++index) {
      if (is_selected[index] || index - begin < leading_count) indices.push_back(index);
    }
    selected_offsets.push_back(std::ssize(indices));
  }
  return {copy_to_device(indices, mask.device()), std::move(selected_offsets)};
}

at::Tensor select_label_columns(const at::Tensor& values, const SelectionOptions& options) {
  if (options.labels.empty()) return values;
  return values.index_select(1, copy_to_device(options.labels, values.device()));
}

std::optional<double> get_always_keep_score(const SelectionOptions& options) {
  // The margin keeps rounding from dropping a score that equals the threshold.
  constexpr double kMargin = 1e-6;
  return options.always_keep_score.transform(
      [&](double score) { return std::max(score, options.score_threshold) * (1 - kMargin); });
}

std::optional<double> get_always_keep_logit(const SelectionOptions& options) {
  return get_always_keep_score(options).transform(
      [](double score) { return std::log(score / (1 - score)); });
}

ops::Selection select_top_scores(const at::Tensor& scores, c10::IntArrayRef offsets, int64_t limit,
                                 std::optional<double> always_keep_score) {
  return select_top_with_exemptions(scores, limit, always_keep_score, [&](int64_t count) {
    return ops::segment_topk(scores, offsets, count);
  });
}

Candidates select_top_candidates(Candidates candidates, int64_t limit,
                                 const SelectionOptions& options) {
  candidates.scores = penalize_excluded_labels(candidates, options);
  return candidates.select(select_top_scores(candidates.scores, candidates.offsets, limit,
                                             get_always_keep_score(options)));
}

Candidates select_top_pairs(const at::Tensor& scores, const std::vector<int64_t>& offsets,
                            int64_t limit, std::optional<double> always_keep_score,
                            const SelectionOptions& options) {
  const int64_t column_count = scores.size(1);
  const at::Tensor flat_scores = scores.flatten();
  ops::Selection topk = select_top_scores(flat_scores, multiply_offsets(offsets, column_count),
                                          limit, always_keep_score);
  at::Tensor labels = topk.rows.remainder(column_count);
  if (!options.labels.empty())
    labels = copy_to_device(options.labels, labels.device()).index_select(0, labels);
  return {topk.rows.div(column_count, "floor"), labels, flat_scores.index_select(0, topk.rows),
          std::move(topk.offsets)};
}

Candidates apply_nms(const Candidates& candidates, const SelectionOptions& options,
                     const std::optional<at::Tensor>& is_valid) {
  at::Tensor is_eligible =
      penalize_excluded_labels(candidates, options).gt(options.score_threshold);
  if (is_valid) is_eligible.logical_and_(*is_valid);
  const auto groups = options.is_class_agnostic ? std::nullopt : std::optional(candidates.labels);
  const auto run_nms = [&](int64_t limit) {
    return ops::nms({candidates.boxes, candidates.offsets}, candidates.scores,
                    options.nms_threshold, {groups, is_eligible, limit});
  };
  return candidates.select(select_top_with_exemptions(
      candidates.scores, options.detections_per_image, get_always_keep_score(options), run_nms));
}

}  // namespace nopad::detection
