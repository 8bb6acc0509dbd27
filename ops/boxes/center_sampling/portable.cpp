#include <nopad/ops/boxes/center_sampling/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE int64_t match_anchor(const MatchAnchorCenters<T>& args, int64_t index) {
  using math::max, math::min;
  const int64_t segment =
      find_segment(args.level_offsets, args.image_count * args.level_count, index);
  const int64_t image = segment / args.level_count, level = segment % args.level_count;
  const Box<T> anchor = args.anchors[index];
  const T x = (anchor.x1 + anchor.x2) / 2, y = (anchor.y1 + anchor.y2) / 2;
  const T size = anchor.x2 - anchor.x1;
  int64_t best_target = args.background_index;
  T best_quality = T{1e-5};
  for (int64_t i = args.target_offsets[image]; i < args.target_offsets[image + 1]; ++i) {
    const Box<T> box = args.targets[i];
    const T dx = x - (box.x1 + box.x2) / 2, dy = y - (box.y1 + box.y2) / 2;
    const T min_distance = min(min(x - box.x1, y - box.y1), min(box.x2 - x, box.y2 - y));
    const T max_distance = max(max(x - box.x1, y - box.y1), max(box.x2 - x, box.y2 - y));
    const bool is_eligible = max(max(dx, -dx), max(dy, -dy)) < args.radius * size &&
                             min_distance > 0 && (level == 0 || max_distance > 4 * size) &&
                             (level == args.level_count - 1 || max_distance < 8 * size);
    // As in torchvision's FCOS, the smallest box wins. A float32 near 1e8 has an ULP of 8.
    const T quality = T{1e8} - box.area();
    if (is_eligible && quality > best_quality) {
      best_target = i;
      best_quality = quality;
    }
  }
  return best_target;
}

template <typename T>
void run(const MatchAnchorCenters<T>& args, Workspace& workspace) {
  for_each_index(workspace, args.anchor_count,
                 [=] NOPAD_DEVICE(int64_t i) { args.output[i] = match_anchor(args, i); });
}

}  // namespace

NOPAD_KERNEL(MatchAnchorCenters<float>)
NOPAD_KERNEL(MatchAnchorCenters<double>)

}  // namespace nopad
