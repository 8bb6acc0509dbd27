// Lists the tensor members of Detections, so that generic code can split, convert or write them.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/detections.h>

namespace nopad::detection {

struct ResultField {
  const char* key;  // the key in Python's dicts, which is torchvision's
  at::Tensor Detections::* tensor;
  /// Returns one detection's flattened values of this field, or none if it lacks the field.
  std::vector<double> (*get_values)(const Detection&);
  /// The key in the CLI's JSON output. Null unless the field is written there as a flat list.
  const char* json_key = nullptr;
};

c10::ArrayRef<ResultField> get_result_fields();

/// Converts each row of `tensors` to a struct. Masks must be in `box_masks`.
std::vector<Detection> unpack_detections(const Detections& tensors);

/// Converts `detections` to tensors on `device`, with the fields and trailing dims of
/// `shape_template`.
Detections pack_detections(const std::vector<Detection>& detections,
                           const Detections& shape_template, c10::Device device);

/// Calls `visit` for the box corners, the keypoints and the center of the rotated box.
void visit_points(Detection& detection, c10::function_ref<void(float& x, float& y)> visit);

}  // namespace nopad::detection
