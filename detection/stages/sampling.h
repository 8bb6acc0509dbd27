// The sampler of anchors and proposals, as torchvision's BalancedPositiveNegativeSampler.
#pragma once

#include <nopad/detection/stages/config.h>

namespace nopad::detection {

/// The IoU thresholds for matching boxes to targets, and the sample sizes for the loss.
struct SamplerConfig {
  double foreground_iou = 0, background_iou = 0;
  int64_t batch_size_per_image = 0;
  double positive_fraction = 0;
};

struct SampledBoxes {
  ops::Selection selection;               // the indices of the sampled boxes, ascending
  at::Tensor positive_indices;            // the positions of the positives in the sample
  std::vector<int64_t> host_indices;      // a host copy of the sampled box indices
  std::vector<int64_t> positive_offsets;  // [images + 1]: each image's start in the positives
};

/// Samples `batch_size_per_image` boxes of each image: the positives with the highest
/// `random_keys`, at most positive_fraction * batch_size_per_image, and then the negatives with the
/// highest keys. `random_keys` has a value in [0, 1) for each box. Synchronizes with the device
/// once.
SampledBoxes sample_boxes(const at::Tensor& is_positive, const at::Tensor& is_negative,
                          const at::Tensor& random_keys, c10::IntArrayRef offsets,
                          const SamplerConfig& config);

}  // namespace nopad::detection
