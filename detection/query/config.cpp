#include <nopad/detection/query/config.h>
#include <nopad/detection/stages/config_json.h>

namespace nopad::detection {

QueryConfig QueryConfig::from_json(std::string_view text) {
  const nlohmann::json json = parse_json(text);
  QueryConfig config;
  config.transform = read_transform(json.at("transform"));
  config.selection = read_selection(json, "head", /*has_nms=*/false);
  json.at("head").at("has_softmax").get_to(config.has_softmax);
  check_range("head.score_threshold", config.selection.score_threshold, 0, 1);
  // DETR-style models take unpadded images, so only 1 is valid.
  check_range("size_divisible", config.transform.size_divisible, 1, 1);
  return config;
}

}  // namespace nopad::detection
