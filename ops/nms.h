#pragma once

#include <optional>

#include <nopad/nested/box_batch.h>

namespace nopad::ops {

struct NmsOptions {
  /// Integer group ids [K], such as class labels. A box suppresses only boxes of the same image and
  /// group.
  std::optional<at::Tensor> groups;
  /// Boolean mask [K]. Boxes whose entry is false are dropped before suppression.
  std::optional<at::Tensor> candidates;
  /// The maximum number of boxes to keep per image.
  std::optional<int64_t> limit;
};

/// Indices into the concatenated boxes or scores of a batch, grouped by image.
struct Selection {
  at::Tensor rows;               // int64, on the device
  std::vector<int64_t> offsets;  // image i has rows[offsets[i]:offsets[i + 1]]
};

/// Greedy non-maximum suppression for all images of a batch. A box is suppressed if its IoU with a
/// kept box of higher score exceeds `iou_threshold`. Each image's result is sorted by descending
/// score, then ascending index. Synchronizes with the device once, to read the counts.
Selection nms(const BoxBatch& boxes, const at::Tensor& scores, double iou_threshold,
              const NmsOptions& options = {});

}  // namespace nopad::ops
