#pragma once

#include <nopad/detection/dense/output.h>
#include <nopad/detection/stages/detection_batch.h>

namespace nopad::detection {

DetectionBatch select_dense_detections(const DenseOutput& output, const PreparedImages& images,
                                       const DenseConfig& config);

}  // namespace nopad::detection
