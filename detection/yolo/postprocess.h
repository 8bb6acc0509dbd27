// Post-processing of a YOLO model's outputs. Shapes: K detections in the batch.
#pragma once

#include <nopad/detection/stages/detection_batch.h>
#include <nopad/detection/yolo/config.h>

namespace nopad::detection {

/// The head's outputs at each level. `auxiliary_values` are mask coefficients, keypoints or angles.
/// `objectness` and `auxiliary_values` are empty if the head does not predict them.
struct YoloOutput {
  std::vector<ImageBatch> boxes, class_logits, objectness, auxiliary_values;
};

/// Concatenates `levels` to one row for each anchor of each grid cell.
at::Tensor concat_head_levels(c10::ArrayRef<ImageBatch> levels, const YoloConfig& config);

/// Returns each image's detections by descending score, in the coordinates of its padded input.
/// `auxiliary_values` are mask coefficients [K, prototypes] or keypoints [K, keypoints, 2 or 3], if
/// the head has those. Synchronizes with the device once or twice.
Candidates select_yolo_detections(const YoloOutput& output, const YoloConfig& config);

/// Returns the transform that the model's reference implementation assumes when it rescales boxes.
Letterbox compute_letterbox(const PreparedImages& images, const YoloConfig& config);

/// Converts the result of `select_yolo_detections` to original coordinates. Masks are not computed.
DetectionBatch make_yolo_detections(const Candidates& selected, const PreparedImages& images,
                                    const YoloConfig& config, int64_t class_count);

}  // namespace nopad::detection
