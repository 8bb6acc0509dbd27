#pragma once

#include <nopad/detection/stages/config.h>

namespace nopad::detection {

/// The settings of RetinaNet, FCOS and SSD. docs/model-format.md describes their stored keys.
struct DenseConfig : Config {
  enum class Architecture : uint8_t { kRetinaNet, kFcos, kSsd };

  Architecture architecture = Architecture::kRetinaNet;
  int64_t topk_candidates = 0;  // the top-k before NMS, per level or, in SSD, per class
  ops::BoxCoderConfig box_coder;
  double foreground_iou = 0, background_iou = 0;
  std::string box_loss;               // RetinaNet only
  double center_sampling_radius = 0;  // FCOS only, as a multiple of the anchor size
  double negatives_per_positive = 0;  // SSD only
  std::vector<double> anchor_steps;   // SSD only: empty, or each level's anchor spacing in pixels

  static DenseConfig from_json(std::string_view text);

  bool is_fcos() const { return architecture == Architecture::kFcos; }
  bool is_ssd() const { return architecture == Architecture::kSsd; }
};

}  // namespace nopad::detection
