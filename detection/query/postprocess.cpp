#include <c10/core/GradMode.h>

#include <nopad/detection/query/postprocess.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

/// Returns each image's top candidates by descending score. A prediction is one object query.
Candidates select_query_candidates(const ImageBatch& logits, const QueryConfig& config) {
  const SelectionOptions& options = config.selection;
  const at::Tensor values = to_compute_dtype(logits.values());
  const std::vector<int64_t>& offsets = logits.layout().offsets();
  if (config.has_softmax || options.is_class_agnostic) {
    const at::Tensor probabilities =
        config.has_softmax ? values.softmax(1).slice(1, 0, -1) : batch_invariant_sigmoid(values);
    const auto [scores, labels] = probabilities.max(1);
    return select_top_candidates({.labels = labels, .scores = scores, .offsets = offsets},
                                 options.detections_per_image, options);
  }
  Candidates pairs =
      select_top_pairs(select_label_columns(values, options), offsets, options.detections_per_image,
                       get_always_keep_logit(options), options);
  pairs.scores = batch_invariant_sigmoid(pairs.scores);
  return pairs;
}

}  // namespace

DetectionBatch select_query_detections(const ImageBatch& logits, const ImageBatch& boxes,
                                       const PreparedImages& images, const QueryConfig& config) {
  const c10::NoGradGuard no_grad;
  const int64_t class_count = config.count_classes(logits.channels());
  TORCH_CHECK_VALUE(logits.layout() == boxes.layout() && boxes.channels() == 4 && class_count > 0,
                    "each query must have class logits and 4 box values, got logits ", logits,
                    " and boxes ", boxes);
  Candidates topk = select_query_candidates(logits, config);
  topk.boxes =
      to_compute_dtype(boxes.values()).index_select(0, std::exchange(topk.prediction_indices, {}));
  // A non-finite box turns its score into NaN here, so one device synchronization checks both.
  const at::Tensor host_scores =
      topk.scores.add(topk.boxes.sum(1).mul(0)).to(c10::kCPU, at::kDouble);
  if (host_scores.isnan().any().item<bool>()) check_finite_output(logits.values(), boxes.values());
  const auto [kept_indices, offsets] =
      select_masked_indices(host_scores.gt(config.selection.score_threshold), topk.offsets);
  const c10::Device device = topk.boxes.device();
  Candidates kept = topk.select({copy_to_device(kept_indices, device), offsets});
  const Layout unit_sizes(std::vector(logits.size(), Size{1, 1}));
  kept.boxes = convert_to_corners(kept.boxes.slice(1, 0, 2), kept.boxes.slice(1, 2))
                   .mul(compute_scale_factors(offsets, unit_sizes, images.resized, device));
  return {kept, class_count};
}

}  // namespace nopad::detection
