#include <algorithm>
#include <ranges>

#include <nopad/detection/rcnn/config.h>
#include <nopad/detection/stages/config_json.h>

namespace nopad::detection {
namespace {

// In these functions, `path` is the location of `json` in the config, for error messages.

RcnnConfig::ProposalLimits read_proposal_limits(const nlohmann::json& json,
                                                const std::string& path) {
  const RcnnConfig::ProposalLimits limits{.pre_nms_top_n = json.at("before_nms"),
                                          .post_nms_top_n = json.at("after_nms")};
  check_range(path + ".before_nms", limits.pre_nms_top_n, 0, kMaxBoxes);
  check_range(path + ".after_nms", limits.post_nms_top_n, 0, kMaxBoxes);
  return limits;
}

SamplerConfig read_sampler(const nlohmann::json& json, const std::string& path) {
  const SamplerConfig sampler{.foreground_iou = json.at("foreground_iou"),
                              .background_iou = json.at("background_iou"),
                              .batch_size_per_image = json.at("per_image"),
                              .positive_fraction = json.at("positive_fraction")};
  check_range(path + ".per_image", sampler.batch_size_per_image, 1, kMaxBoxes);
  check_range(path + ".positive_fraction", sampler.positive_fraction, 0, 1);
  TORCH_CHECK_VALUE(sampler.background_iou <= sampler.foreground_iou, path, ".background_iou (",
                    sampler.background_iou, ") must not exceed foreground_iou (",
                    sampler.foreground_iou, ")");
  return sampler;
}

RcnnConfig::Pooler read_pooler(const nlohmann::json& json, const std::string& path,
                               const std::vector<Config::Level>& backbone_levels) {
  RcnnConfig::Pooler pooler;
  json.at("strides").get_to(pooler.strides);
  json.at("output_size").get_to(pooler.output_size);
  json.at("sampling_ratio").get_to(pooler.sampling_ratio);
  json.at("canonical_scale").get_to(pooler.canonical_scale);
  json.at("canonical_level").get_to(pooler.canonical_level);
  check_range(path + ".output_size", pooler.output_size.height, 1, 64);
  check_range(path + ".output_size", pooler.output_size.width, 1, 64);
  check_range(path + ".sampling_ratio", pooler.sampling_ratio, INT64_MIN, 64);
  for (const std::string& name : json.at("levels").get<std::vector<std::string>>()) {
    const auto level = std::ranges::find(backbone_levels, name, &Config::Level::name);
    TORCH_CHECK_VALUE(level != backbone_levels.end(), path, ".levels contains \"", name,
                      "\", which is not an output of the backbone");
    pooler.levels.push_back(level - backbone_levels.begin());
  }
  auto& strides = pooler.strides;
  TORCH_CHECK_VALUE(!pooler.levels.empty(), path, ".levels must not be empty");
  TORCH_CHECK_VALUE(strides.size() == pooler.levels.size(), path, " has ", pooler.levels.size(),
                    " levels but ", strides.size(), " strides");
  for (const double stride : std::views::join(strides))
    check_range(path + ".strides", stride, 1e-3, kMaxShortSide);
  // Trailing levels that repeat a stride, as in MobileNet's FPN, never get a box: drop them.
  while (strides.size() > 1 && strides.back() == strides[strides.size() - 2]) strides.pop_back();
  pooler.levels.resize(strides.size());
  for (const auto& [finer, coarser] : std::views::pairwise(strides)) {
    TORCH_CHECK_VALUE(coarser[0] == 2 * finer[0] && coarser[1] == 2 * finer[1], path,
                      ": each level must have twice the stride of the previous one, got ",
                      c10::ArrayRef<double>(finer), " and then ", c10::ArrayRef<double>(coarser));
  }
  return pooler;
}

}  // namespace

RcnnConfig RcnnConfig::from_json(std::string_view text) {
  const nlohmann::json json = parse_json(text);
  RcnnConfig config;
  read_shared_config(json, config);
  const nlohmann::json &rpn = json.at("rpn"), &box = json.at("box");
  config.rpn = {.training = read_proposal_limits(rpn.at("training"), "rpn.training"),
                .inference = read_proposal_limits(rpn.at("inference"), "rpn.inference"),
                .nms_threshold = rpn.at("nms_threshold"),
                .score_threshold = rpn.at("score_threshold"),
                .min_size = rpn.at("min_size"),
                .box_coder = rpn.at("coding"),
                .sampler = read_sampler(rpn.at("sampling"), "rpn.sampling")};
  check_range("rpn.nms_threshold", config.rpn.nms_threshold, 0, 1);
  config.selection = read_selection(json, "box");
  box.at("coding").get_to(config.box_coder);
  config.box_sampler = read_sampler(box.at("sampling"), "box.sampling");
  config.box_pooler = read_pooler(box.at("pooler"), "box.pooler", config.levels);
  if (json.contains("mask_pooler"))
    config.mask_pooler = read_pooler(json["mask_pooler"], "mask_pooler", config.levels);
  if (json.contains("keypoint_pooler"))
    config.keypoint_pooler = read_pooler(json["keypoint_pooler"], "keypoint_pooler", config.levels);
  return config;
}

}  // namespace nopad::detection
