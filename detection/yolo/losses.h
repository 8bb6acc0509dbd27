#pragma once

#include <nopad/detection/stages/targets.h>
#include <nopad/detection/yolo/postprocess.h>

namespace nopad::detection {

/// Returns the losses of any head that predicts axis-aligned boxes. Each is summed over the batch
/// and divided by the number of objects. Does not synchronize with the device.
NamedLosses compute_yolo_losses(const YoloOutput& output, const Targets& targets,
                                const PreparedImages& images, const YoloConfig& config);

}  // namespace nopad::detection
