#pragma once

#include <nopad/detection/dense/output.h>
#include <nopad/detection/stages/targets.h>

namespace nopad::detection {

/// Returns the losses with torchvision's names and order. Synchronizes with the device once.
NamedLosses compute_dense_losses(const DenseOutput& output, const Targets& targets,
                                 const DenseConfig& config);

}  // namespace nopad::detection
