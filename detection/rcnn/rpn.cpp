#include <c10/core/GradMode.h>

#include <nopad/detection/rcnn/rpn.h>
#include <nopad/detection/stages/anchors.h>
#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/finite_checks.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {

RpnOutput gather_rpn_output(const std::vector<ImageBatch>& objectness,
                            const std::vector<ImageBatch>& deltas, const PreparedImages& images,
                            const RcnnConfig& config) {
  check_head_outputs("the RPN head's objectness", objectness, 1, objectness, images, config);
  check_head_outputs("the RPN head's box deltas", deltas, 4, objectness, images, config);
  Anchors anchors = generate_anchors(objectness, images, config);
  return {std::move(anchors.boxes), flatten_by_anchor(objectness, 1).squeeze(1),
          flatten_by_anchor(deltas, 4), std::move(anchors.level_offsets)};
}

BoxBatch select_proposals(const RpnOutput& output, const PreparedImages& images,
                          const RcnnConfig& config, bool training) {
  const c10::NoGradGuard no_grad;
  const RcnnConfig::Rpn& rpn = config.rpn;
  const auto [pre_nms_top_n, post_nms_top_n] = training ? rpn.training : rpn.inference;
  const ops::Selection topk = ops::segment_topk(output.logits, output.level_offsets, pre_nms_top_n);
  const BoxBatch anchors(output.anchors.values().index_select(0, topk.rows),
                         merge_level_offsets(topk.offsets, config.levels.size()));
  const at::Tensor deltas = output.deltas.index_select(0, topk.rows);
  const at::Tensor boxes =
      ops::decode_boxes(deltas, anchors, images.resized, rpn.box_coder).squeeze(1);
  const at::Tensor scores =
      batch_invariant_sigmoid(to_compute_dtype(output.logits.index_select(0, topk.rows)));

  // Each level is a separate NMS group, so boxes of different levels do not suppress each other.
  std::vector<int64_t> nms_group_ids;
  for (int64_t group_id = 1; group_id < std::ssize(topk.offsets); ++group_id)
    nms_group_ids.resize(topk.offsets[group_id], group_id);
  ops::Selection kept = ops::nms(
      anchors.with_values(boxes), scores, rpn.nms_threshold,
      {.groups = copy_to_device(nms_group_ids, boxes.device()),
       .candidates = has_min_size(boxes, rpn.min_size).logical_and_(scores.ge(rpn.score_threshold)),
       .limit = post_nms_top_n});
  if (!training) check_finite_if_any_image_empty(kept.offsets, output.logits, output.deltas);
  return {boxes.index_select(0, kept.rows), std::move(kept.offsets)};
}

}  // namespace nopad::detection
