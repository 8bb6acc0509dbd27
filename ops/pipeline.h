// The pre- and post-processing operators of a detector. Each handles the entire batch in one call,
// without host synchronization, and is not differentiable. A Layout lists the size of each image.
#pragma once

#include <array>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>
#include <nopad/ops/nms.h>

namespace nopad::ops {

/// A view of an input image in the caller's memory.
struct SourceImage {
  at::Tensor pixels;  // [C, H, W] with any strides; uint8, or the output's dtype
  bool reverse_channels = false;
};

/// By default, a resized image is padded on the right and bottom, with zeros after normalization.
struct LetterboxOptions {
  bool is_centered = false;
  std::optional<double> pad_value{};  // a pixel value before normalization
};

/// Resizes each image bilinearly without antialiasing, computes (value - mean) / std, and pads the
/// result. uint8 values are first divided by 255.
ImageBatch resize_normalize(c10::ArrayRef<SourceImage> input, const Layout& resized,
                            const Layout& padded, c10::ArrayRef<double> mean,
                            c10::ArrayRef<double> std, const at::TensorOptions& options,
                            const LetterboxOptions& letterbox = {});

/// Returns the indices of the top `k` scores in each range of `offsets`, stably sorted descending.
Selection segment_topk(const at::Tensor& scores, c10::IntArrayRef offsets, int64_t k);

/// A feature map. Every cell repeats cell_anchors[first_anchor:first_anchor + anchor_count].
struct AnchorGrid {
  Size size;
  Size stride;
  int64_t first_anchor;
  int64_t anchor_count;
};

/// Returns [anchors, 4], ordered by grid, then cell. `cell_anchors` [A, 4] are centered at (0, 0).
at::Tensor grid_anchors(const at::Tensor& cell_anchors, c10::ArrayRef<AnchorGrid> grids);

/// The parameters of the R-CNN box deltas (dx, dy, dw, dh), as in torchvision's BoxCoder.
struct BoxCoderConfig {
  std::array<double, 4> weights{1, 1, 1, 1};
  double max_log_ratio = 0;  // the upper bound of dw and dh, torchvision's bbox_xform_clip
};

/// Applies `deltas` [K, M * 4] to `reference_boxes`. Returns [K, M, 4] boxes, clipped to the image.
at::Tensor decode_boxes(const at::Tensor& deltas, const BoxBatch& reference_boxes,
                        const Layout& image_sizes, const BoxCoderConfig& coder);

/// The results of `match_boxes` for a negative box, and for a box that the loss excludes.
inline constexpr int64_t kBackground = -1;
inline constexpr int64_t kIgnored = -2;

/// Matches each box to the target of its image with the highest IoU, as torchvision's Matcher does.
/// Returns that target's index if the IoU is at least `high_threshold`, kBackground if it is below
/// `low_threshold`, and kIgnored otherwise. `allow_low_quality_matches` also matches the boxes that
/// have a target's highest IoU, regardless of the thresholds.
at::Tensor match_boxes(const BoxBatch& boxes, const BoxBatch& targets, double low_threshold,
                       double high_threshold, bool allow_low_quality_matches);

/// FCOS center sampling. Returns the index of each anchor's smallest valid target, or kBackground.
/// For an anchor with center c and size s, a valid target contains c, its center is within
/// `radius_in_anchor_sizes` * s of c, and its farthest edge is 4 * s to 8 * s from c. The first
/// level has no lower bound on that distance, and the last level has no upper bound.
at::Tensor match_anchor_centers(const BoxBatch& anchors, c10::IntArrayRef level_offsets,
                                const BoxBatch& targets, double radius_in_anchor_sizes);

/// The ground-truth masks of a batch.
struct TargetMasks {
  /// One tensor per image: [M, H, W], sampled as if resized by nearest neighbor. If `windows` is
  /// set, the tensor instead concatenates each mask's flattened rectangular crop.
  std::vector<at::Tensor> pixels;
  /// int64 [masks, 5]: each mask's offset in `pixels`, and its y, x, height and width in the
  /// resized image. A cropped mask needs only as much memory as its bounding box.
  std::optional<at::Tensor> windows{};
  std::vector<int64_t> window_offsets{};  // [images + 1]: each image's start in `windows`
};

/// Returns [K, mask_size, mask_size]: the fraction of each grid cell of each box that its matched
/// mask covers. `matched_mask_indices` index the masks of the entire batch.
at::Tensor crop_masks(const TargetMasks& masks, const Layout& resized_sizes, const BoxBatch& boxes,
                      const at::Tensor& matched_mask_indices, int64_t mask_size);

/// Resizes `masks` [K, 1, S, S] to their boxes. Returns [boxes, 1, H, W] for each image.
std::vector<at::Tensor> paste_masks(const at::Tensor& masks, const BoxBatch& boxes,
                                    const Layout& image_sizes);

/// Returns [K, J, 3]: the x, y and score of each heatmap's maximum. `heatmaps` [K, J, h, w] are
/// first resized to their boxes.
at::Tensor decode_keypoints(const at::Tensor& heatmaps, const at::Tensor& boxes);

}  // namespace nopad::ops
