#include <cmath>

#include <nopad/ops/boxes/rotated_nms/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// The mean (x, y) and the covariance (xx, yy, xy) of a uniform distribution over a rotated box.
struct Gaussian {
  double x, y, xx, yy, xy;

  NOPAD_INLINE double determinant() const { return math::max(xx * yy - xy * xy, 0.0); }
};

NOPAD_INLINE Gaussian fit_gaussian(const float* box) {
  const double variance_w = double{box[2]} * box[2] / 12, variance_h = double{box[3]} * box[3] / 12;
  const double cosine = cos(double{box[4]}), sine = sin(double{box[4]});
  return {box[0], box[1], variance_w * cosine * cosine + variance_h * sine * sine,
          variance_w * sine * sine + variance_h * cosine * cosine,
          (variance_w - variance_h) * cosine * sine};
}

/// Returns whether the Bhattacharyya distance between `a` and `b` is below `max_distance`.
NOPAD_INLINE bool is_within_distance(const Gaussian& a, const Gaussian& b, double max_distance) {
  constexpr double kEpsilon = 1e-7;
  // `combined` has the difference of the means and the sum of the covariances.
  const Gaussian combined{a.x - b.x, a.y - b.y, a.xx + b.xx, a.yy + b.yy, a.xy + b.xy};
  const double mean_term =
      (combined.xx * combined.y * combined.y + combined.yy * combined.x * combined.x -
       2 * combined.xy * combined.x * combined.y) /
      (4 * (combined.determinant() + kEpsilon));
  if (mean_term >= max_distance) return false;  // the covariance term is non-negative
  const double determinant_ratio =
      combined.determinant() / (4 * sqrt(a.determinant() * b.determinant()) + kEpsilon);
  return mean_term + log(determinant_ratio + kEpsilon) / 2 < max_distance;
}

void run(const RotatedFastNms& args, Workspace& workspace) {
  constexpr int64_t kBoxesPerTask = 64;
  auto* gaussians = workspace.allocate<Gaussian>(args.box_count);
  for_each_index(workspace, args.box_count, [=] NOPAD_DEVICE(int64_t row) {
    if (args.candidates[row]) gaussians[row] = fit_gaussian(args.boxes + 5 * row);
  });
  // ProbIoU is 1 - sqrt(1 - exp(-distance)), so the IoU threshold is equivalent to this distance.
  const double max_distance = -log(args.iou_threshold * (2 - args.iou_threshold));
  for_each_index(
      workspace, args.box_count,
      [=] NOPAD_DEVICE(int64_t row) {
        bool keep = args.candidates[row];
        for (int64_t other = args.offsets[find_segment(args.offsets, args.image_count, row)];
             other < row && keep; ++other) {
          keep = args.labels[other] != args.labels[row] || !args.candidates[other] ||
                 !is_within_distance(gaussians[other], gaussians[row], max_distance);
        }
        args.keep[row] = keep;
      },
      kBoxesPerTask);
}

}  // namespace

NOPAD_KERNEL(RotatedFastNms)

}  // namespace nopad
