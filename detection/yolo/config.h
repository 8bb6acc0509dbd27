#pragma once

#include <nopad/detection/stages/config.h>
#include <nopad/ops/yolo.h>

namespace nopad::detection {

/// The settings of a YOLO model. docs/model-format.md describes their stored keys.
struct YoloConfig : Config {
  /// What the head predicts besides boxes and classes. Its stored key is "extra".
  enum class Task : uint8_t { kBoxesOnly, kMask, kKeypoints, kAngle };

  BoxEncoding box_encoding = BoxEncoding::kDistances;
  Task task = Task::kBoxesOnly;
  bool angle_uses_sigmoid = false;  // angle = (sigmoid(prediction) - 0.25) * pi
  int64_t keypoint_count = 0;
  /// keypoint = (prediction * keypoint_scale + keypoint_shift + grid cell index) * stride
  double keypoint_scale = 1, keypoint_shift = 0;
  MaskCrop mask_crop = MaskCrop::kPixelCorner;
  /// Whether a mask whose foreground is entirely in the letterbox padding counts as empty.
  bool excludes_padding_from_masks = false;
  /// Overrides for measuring AP, which needs a far lower score threshold than visualization does.
  SelectionOverrides evaluation_overrides{.score_threshold = 0.001};

  static YoloConfig from_json(std::string_view text);

  int64_t anchors_per_cell() const { return std::ssize(levels[0].anchors); }
  ops::YoloDecodeOptions make_decode_options() const;
};

}  // namespace nopad::detection
