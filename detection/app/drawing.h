// Draws detections. Each command renders the text of the box labels with its own font library.
#pragma once

#include <nopad/detection/detector.h>

namespace nopad::app {

struct ClassMetadata {
  std::vector<std::string> names;  // by label; a label without a name is shown as its number
  std::vector<std::array<int64_t, 2>> skeleton;  // the pairs of keypoint indices to connect

  static ClassMetadata from_detector(const Detector& detector);

  /// Returns text such as "person 0.96". Ground truth has a score of NaN, which is omitted.
  std::string format_detection(const Detection& detection) const;
};

/// The text to draw at the top left corner of a box.
struct BoxLabel {
  int64_t x, y, font_size;
  std::string text;
  std::array<uint8_t, 3> color;
};

/// Draws boxes, masks and skeletons on `image` [H, W, 3], and returns a label for each detection.
/// `masks` is bool [detections, H, W], for detections that do not contain their masks.
std::vector<BoxLabel> draw_detections(const at::Tensor& image,
                                      const std::vector<Detection>& detections,
                                      const ClassMetadata& metadata,
                                      const std::optional<at::Tensor>& masks = {});

/// Returns the top left (x, y) of each label, of size `label_sizes[i]`, inside the image and
/// without overlapping an earlier label. The entry is nullopt if no position near the box is free.
std::vector<std::optional<std::array<int64_t, 2>>> position_box_labels(
    const std::vector<BoxLabel>& labels, const std::vector<Size>& label_sizes, Size image_size);

}  // namespace nopad::app
