// Each box loops over its image's targets, so the [boxes, targets] IoU matrix is never stored.
#include <nopad/ops/boxes/iou_matcher/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// Calls `visit(target, target_iou)` for each target in the image of boxes[row]. The IoU is never
/// negative or NaN, so comparing its bits as integers is equivalent to comparing the floats.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_target(const MatchBoxes<T>& args, int64_t row, const Visit& visit) {
  const int64_t image = find_segment(args.offsets, args.image_count, row);
  const Box<T> box = args.boxes[row];
  for (int64_t i = args.target_offsets[image]; i < args.target_offsets[image + 1]; ++i) {
    visit(i, math::max<T>(0, iou(args.targets[i], box)));
  }
}

/// `max_ious` contains the bit pattern of each target's highest IoU with any box.
template <typename T>
NOPAD_INLINE int64_t match_box(const MatchBoxes<T>& args, const Bits<T>* max_ious, int64_t row) {
  int64_t best_target = -1;
  T best_iou = -1;
  bool is_low_quality_match = false;
  for_each_target(args, row, [&](int64_t target, T target_iou) {
    if (target_iou > best_iou) {
      best_target = target;
      best_iou = target_iou;
    }
    is_low_quality_match |=
        args.allow_low_quality_matches && cast_bits<Bits<T>>(target_iou) == max_ious[target];
  });
  if (best_target < 0) return args.background_index;
  if (is_low_quality_match || best_iou >= args.high_threshold) return best_target;
  return best_iou < args.low_threshold ? args.background_index : args.ignored_index;
}

template <typename T>
void run(const MatchBoxes<T>& args, Workspace& workspace) {
  auto* max_ious = workspace.allocate<Bits<T>>(args.target_count);
  if (args.allow_low_quality_matches) {
    for_each_index(workspace, args.target_count,
                   [=] NOPAD_DEVICE(int64_t target) { max_ious[target] = 0; });
    // A maximum is independent of the order of its operands, so the atomics are deterministic.
    for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t row) {
      for_each_target(args, row, [=](int64_t target, T target_iou) {
        if (target_iou > 0) atomic_max(max_ious + target, cast_bits<Bits<T>>(target_iou));
      });
    });
  }
  for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t row) {
    args.output[row] = match_box(args, max_ious, row);
  });
}

}  // namespace

NOPAD_KERNEL(MatchBoxes<float>)
NOPAD_KERNEL(MatchBoxes<double>)

}  // namespace nopad
