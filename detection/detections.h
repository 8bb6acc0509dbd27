// The results of a Detector. Shapes: D detections in one image, J keypoints, S the size of a mask.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include <nopad/nested/layout.h>

namespace nopad {

namespace detection {
class PrototypeMask;
}

/// One image's detections, sorted by descending score. Fields that the model lacks are undefined.
struct Detections {
  at::Tensor boxes;              // [D, 4]: x1, y1, x2, y2 in pixels of the original image
  at::Tensor labels;             // [D], int64: indexes Detector::categories
  at::Tensor scores;             // [D]
  at::Tensor masks{};            // [D, 1, H, W]: probabilities over the entire image
  at::Tensor box_masks{};        // [D, 1, S, S]: box-relative, with `compact_masks`
  at::Tensor keypoints{};        // [D, J, 3]: x, y, 1
  at::Tensor keypoint_scores{};  // [D, J]: logits
  /// [D, 5]: center x, center y, width, height and clockwise radians. `boxes` enclose these.
  at::Tensor rotated_boxes{};
  /// Internal: one entry for each detection, which becomes its `Detection::prototype_masks`.
  std::vector<std::shared_ptr<const detection::PrototypeMask>> prototype_masks{};
};

struct Keypoint {
  float x = 0, y = 0, score = 0;
};

/// A box that is rotated clockwise about its center, by `angle` radians.
struct RotatedBox {
  float x = 0, y = 0, width = 0, height = 0, angle = 0;

  /// Returns the x and y of each corner, in order around the box.
  std::array<std::array<float, 2>, 4> corners() const;
};

/// A single detection, as a struct without tensors.
struct Detection {
  float x1 = 0, y1 = 0, x2 = 0, y2 = 0;
  float score = 0;
  int64_t label = 0;
  std::vector<float> box_mask;  // [S, S] mask probabilities that span the box, row-major
  std::vector<Keypoint> keypoints;
  std::optional<RotatedBox> rotated_box{};
  /// YOLO only: mask logits from each tile. If not empty, `paste_mask` uses them, not `box_mask`.
  std::vector<std::shared_ptr<const detection::PrototypeMask>> prototype_masks{};
};

/// A binary mask, cropped to a rectangle of the image. Pixels outside the rectangle are 0.
struct MaskPatch {
  int64_t x = 0, y = 0, width = 0, height = 0;
  std::vector<uint8_t> pixels;  // row-major; 1 where the probability exceeds 0.5
};

/// Returns the binary mask of `detection` in its original image, which has `image_size`.
MaskPatch paste_mask(const Detection& detection, Size image_size);

/// Returns the mask of `paste_mask` as the `counts` of COCO's compressed run-length encoding.
std::string encode_mask(const Detection& detection, Size image_size);

}  // namespace nopad
