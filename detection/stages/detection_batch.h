#pragma once

#include <nopad/detection/detections.h>
#include <nopad/detection/stages/selection.h>
#include <nopad/detection/stages/transform.h>

namespace nopad::detection {

/// The detections of all images, concatenated. Masks are in `box_masks`.
struct DetectionBatch : Detections {
  DetectionBatch(const Candidates& candidates, int64_t class_count);

  BoxBatch box_batch() const { return {boxes, offsets}; }
  DetectionBatch to(c10::Device device) const;
  /// Returns views of the detections of each image.
  std::vector<Detections> unbind() const;

  std::vector<int64_t> offsets;  // [images + 1]: start index of each image
  int64_t class_count;
};

/// Maps original to padded input coordinates in YOLO models: input = original * scale + offset.
struct Letterbox {
  std::vector<double> scales_and_offsets;  // [images, 4]: scale_x, scale_y, offset_x, offset_y
  bool clips_to_image;  // whether rescaled points are clamped to the original image
};

/// Maps boxes, rotated boxes and keypoints from the network's input to the original images. Without
/// a `letterbox`, it multiplies by the ratio of the sizes, as torchvision does.
DetectionBatch rescale_to_original(DetectionBatch detections, const PreparedImages& images,
                                   const std::optional<Letterbox>& letterbox = {});

/// Applies `rescale_to_original`, pastes the masks unless `compact_masks`, and splits by image.
std::vector<Detections> finalize_detections(const DetectionBatch& detections,
                                            const PreparedImages& images, bool compact_masks);

}  // namespace nopad::detection
