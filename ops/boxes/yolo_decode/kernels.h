#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// How a YOLO head encodes a box relative to its grid cell.
enum class BoxEncoding : uint8_t {
  kDistances,  // from the cell's center to the four edges, as values or as logits of DFL bins
  kAnchors,    // YOLOv5: logits of the center offset, and of the size relative to an anchor
  kOffsets     // YOLOX: the center's offset from the cell's corner, and the log of the size
};

/// The head's outputs for one level of one image. A row is one prediction. `first_row` counts them
/// in image-major order, and `first_head_row` in the head's level-major order.
struct HeadFeatureMap {
  int64_t first_row, first_head_row, width;
  float stride;
  const float *anchors, *boxes, *classes, *objectness, *angles;  // objectness, angles: nullable
};

/// A row of the `geometry` output is (x1, y1, x2, y2, 0) or, for a rotated box, (x, y, w, h,
/// angle), followed by the grid cell's x, y and stride.
inline constexpr int64_t kGeometryColumns = 8;

struct DecodeYoloHead {
  const HeadFeatureMap* features;
  int64_t feature_count, row_count, anchor_count, class_count, bin_count;
  BoxEncoding encoding;
  float score_threshold;
  bool angle_uses_sigmoid;
  float *scores, *geometry;
  int64_t* indices;  // [row_count, 2]: the label and the head row
};

}  // namespace nopad
