// Task-aligned assignment, from TOOD (Feng et al., 2021). A "row" is the index of a prediction in
// image-major order, and a "head row" is its index in the head's level-major outputs.
#include <cmath>

#include <nopad/ops/boxes/task_aligned_assigner/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

NOPAD_INLINE float reciprocal_sigmoid(float logit) {
  return 1 + static_cast<float>(exp(-double{logit}));
}

/// Returns the alignment metric, score^0.5 * IoU^6.
NOPAD_INLINE float compute_alignment(const AssignTargets& args, int64_t head_row, int64_t label,
                                     float box_iou) {
  float reciprocal_score = reciprocal_sigmoid(args.logits[head_row * args.class_count + label]);
  if (args.objectness != nullptr) reciprocal_score *= reciprocal_sigmoid(args.objectness[head_row]);
  const float iou_cubed = box_iou * box_iou * box_iou;
  return iou_cubed * iou_cubed / sqrtf(reciprocal_score);
}

/// The grid cells along one axis whose centers are inside a target's interval [low, high]. An
/// interval shorter than one cell still gets the nearest cell.
struct CellRange {
  NOPAD_INLINE CellRange(float low, float high, float stride, int64_t cell_count,
                         bool use_center_sampling) {
    const float center = (low + high) / 2 / stride - 0.5F;
    const float radius = use_center_sampling ? 1 : math::max((high - low) / stride, 1.0F) / 2;
    const auto clamp_to_grid = [=](float cell) {
      return cell > 0 ? static_cast<int64_t>(math::min(cell, static_cast<float>(cell_count))) : 0;
    };
    begin = clamp_to_grid(ceilf(center - radius));
    end = clamp_to_grid(floorf(center + radius) + 1);
  }

  int64_t begin, end;
};

/// Finds the target's top-k predictions by a stable insertion sort, and stores their alignments in
/// `args.weights`.
NOPAD_INLINE void select_topk(const AssignTargets& args, int64_t target) {
  const PredictionGrid* grids =
      args.grids + find_segment(args.target_offsets, args.image_count, target) * args.level_count;
  const Box<float> box = args.targets[target];
  const int64_t label = math::clamp<int64_t>(args.labels[target], 0, args.class_count - 1);
  int64_t* rows = args.rows[target];
  float* alignments = args.weights[target];
  for (int64_t k = 0; k < args.topk; ++k) {
    rows[k] = grids->first_row;
    alignments[k] = 0;
  }
  for (const PredictionGrid* grid = grids; grid < grids + args.level_count; ++grid) {
    const CellRange range_y(box.y1, box.y2, grid->stride, grid->size.y, args.use_center_sampling);
    const CellRange range_x(box.x1, box.x2, grid->stride, grid->size.x, args.use_center_sampling);
    for (int64_t y = range_y.begin; y < range_y.end; ++y) {
      const int64_t end = (y * grid->size.x + range_x.end) * args.anchor_count;
      for (int64_t i = (y * grid->size.x + range_x.begin) * args.anchor_count; i < end; ++i) {
        const float box_iou = iou(args.boxes[grid->first_row + i], box);
        const float alignment = compute_alignment(args, grid->first_head_row + i, label, box_iou);
        int64_t k = args.topk - 1;
        if (!(alignment > alignments[k])) continue;
        for (; k > 0 && alignment > alignments[k - 1]; --k) {
          rows[k] = rows[k - 1];
          alignments[k] = alignments[k - 1];
        }
        rows[k] = grid->first_row + i;
        alignments[k] = alignment;
      }
    }
  }
}

/// A prediction that several targets select is assigned to the target with the highest priority:
/// the highest IoU, then the lowest index.
NOPAD_INLINE uint64_t compute_priority(const AssignTargets& args, int64_t target, int64_t row) {
  const auto iou_bits = cast_bits<uint32_t>(iou(args.boxes[row], args.targets[target]));
  return uint64_t{iou_bits} << 32 | ~static_cast<uint32_t>(target);
}

/// Zeroes the weights of predictions assigned to another target, and scales the remaining
/// weights so that their maximum equals the maximum IoU.
NOPAD_INLINE void normalize_weights(const AssignTargets& args, int64_t target,
                                    const uint64_t* max_priorities) {
  float* weights = args.weights[target];
  float max_alignment = 0, max_iou = 0;
  for (int64_t k = 0; k < args.topk; ++k) {
    const int64_t row = args.rows[target][k];
    if (max_priorities[row] != compute_priority(args, target, row)) weights[k] = 0;
    if (weights[k] == 0) continue;
    max_alignment = math::max(max_alignment, weights[k]);
    max_iou = math::max(max_iou, iou(args.boxes[row], args.targets[target]));
  }
  for (int64_t k = 0; k < args.topk && max_alignment > 0; ++k)
    weights[k] = weights[k] / max_alignment * max_iou;
}

void run(const AssignTargets& args, Workspace& workspace) {
  constexpr int64_t kTargetsPerTask = 8;
  auto* max_priorities = workspace.allocate<uint64_t>(args.row_count);
  for_each_index(workspace, args.row_count,
                 [=] NOPAD_DEVICE(int64_t row) { max_priorities[row] = 0; });
  for_each_index(
      workspace, args.target_count,
      [=] NOPAD_DEVICE(int64_t target) {
        select_topk(args, target);
        for (int64_t k = 0; k < args.topk && args.weights[target][k] > 0; ++k) {
          const int64_t row = args.rows[target][k];
          atomic_max(max_priorities + row, compute_priority(args, target, row));
        }
      },
      kTargetsPerTask);
  for_each_index(workspace, args.target_count, [=] NOPAD_DEVICE(int64_t target) {
    normalize_weights(args, target, max_priorities);
  });
}

}  // namespace

NOPAD_KERNEL(AssignTargets)

}  // namespace nopad
