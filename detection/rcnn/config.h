#pragma once

#include <nopad/detection/stages/sampling.h>

namespace nopad::detection {

/// The settings of an R-CNN's stages. docs/model-format.md describes their stored keys.
struct RcnnConfig : Config {
  struct ProposalLimits {
    int64_t pre_nms_top_n = 0;   // for each level of each image
    int64_t post_nms_top_n = 0;  // for each image
  };

  struct Rpn {
    ProposalLimits training, inference;
    double nms_threshold = 0, score_threshold = 0, min_size = 0;
    ops::BoxCoderConfig box_coder;
    SamplerConfig sampler;
  };

  /// The arguments of a head's multi-scale ROI align.
  struct Pooler {
    std::vector<size_t> levels;                  // indices into `Config::levels`, finest first
    std::vector<std::array<double, 2>> strides;  // (stride_y, stride_x) of each of those levels
    Size output_size;
    int64_t sampling_ratio = 0;
    double canonical_scale = 0;  // a box of this size in pixels is pooled from `canonical_level`
    int64_t canonical_level = 0;
  };

  Rpn rpn;
  ops::BoxCoderConfig box_coder;
  SamplerConfig box_sampler;
  Pooler box_pooler;
  std::optional<Pooler> mask_pooler, keypoint_pooler;

  static RcnnConfig from_json(std::string_view text);
};

}  // namespace nopad::detection
