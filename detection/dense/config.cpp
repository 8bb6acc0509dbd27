#include <nopad/detection/dense/config.h>
#include <nopad/detection/stages/config_json.h>

namespace nopad::detection {

DenseConfig DenseConfig::from_json(std::string_view text) {
  const nlohmann::json json = parse_json(text);
  DenseConfig config;
  config.architecture = read_enum_key<Architecture>(json, "kind", {"retinanet", "fcos", "ssd"});
  read_shared_config(json, config);
  config.requires_fixed_size = config.is_ssd() && config.transform.fixed_size.has_value();
  config.selection = read_selection(json, "head");
  const nlohmann::json& head = json.at("head");
  head.at("candidates").get_to(config.topk_candidates);
  head.at("coding").get_to(config.box_coder);
  head.at("foreground_iou").get_to(config.foreground_iou);
  head.at("background_iou").get_to(config.background_iou);
  head.at("box_loss").get_to(config.box_loss);
  head.at("centre_radius").get_to(config.center_sampling_radius);
  head.at("negatives_per_positive").get_to(config.negatives_per_positive);
  const std::vector<double>& steps = head.at("steps").get_to(config.anchor_steps);
  check_range("head.candidates", config.topk_candidates, 0, kMaxBoxes);
  TORCH_CHECK_VALUE(config.background_iou <= config.foreground_iou, "head.background_iou (",
                    config.background_iou, ") must not exceed foreground_iou (",
                    config.foreground_iou, ")");
  TORCH_CHECK_VALUE(steps.empty() || steps.size() == config.levels.size(),
                    "head.steps must have 0 or ", config.levels.size(), " values, got ",
                    steps.size());
  for (const double step : steps) check_range("head.steps", step, 1e-3, kMaxShortSide);
  return config;
}

}  // namespace nopad::detection
