#include <nopad/detection/stages/config_json.h>
#include <nopad/detection/yolo/config.h>

namespace nopad::detection {

YoloConfig YoloConfig::from_json(std::string_view text) {
  const nlohmann::json json = parse_json(text);
  YoloConfig config;
  read_shared_config(json, config);
  const auto encoding =
      read_enum_key<BoxEncoding>(json, "coding", {"distances", "anchors", "offsets"});
  config.box_encoding = encoding;
  config.task = read_enum_key<Task>(json, "extra", {"none", "mask", "keypoints", "angle"});
  config.selection = read_selection(json, "head");
  const nlohmann::json& head = json.at("head");
  head.at("has_nms").get_to(config.selection.has_nms);
  head.at("is_agnostic").get_to(config.selection.is_class_agnostic);
  head.at("squashes_angle").get_to(config.angle_uses_sigmoid);
  head.at("keypoint_count").get_to(config.keypoint_count);
  head.at("keypoint_scale").get_to(config.keypoint_scale);
  head.at("keypoint_shift").get_to(config.keypoint_shift);
  read_optional_key(json, "ignores_border_masks", config.excludes_padding_from_masks);
  if (json.contains("mask_crop")) {
    config.mask_crop =
        read_enum_key<MaskCrop>(json, "mask_crop", {"pixel_corner", "pixel_center", "cell"});
  }
  if (json.contains("validation")) {
    const SelectionOptions options = read_selection(json, "validation");
    check_range("validation.score_threshold", options.score_threshold, 0, 1);
    config.evaluation_overrides = {options.score_threshold, options.nms_threshold,
                                   options.detections_per_image,
                                   json["validation"].at("is_multi_label")};
  }
  // A YOLOX model without "channel_order" has format version 3, whose graph converts RGB to BGR.
  config.transform.graph_reverses_channels =
      encoding == BoxEncoding::kOffsets && !json["transform"].contains("channel_order");

  check_range("head.score_threshold", config.selection.score_threshold, 0, 1);
  const bool has_keypoints = config.task == Task::kKeypoints;
  check_range("head.keypoint_count", config.keypoint_count, has_keypoints ? 1 : 0,
              has_keypoints ? 1024 : 0);
  TORCH_CHECK_VALUE(encoding == BoxEncoding::kDistances ||
                        (config.task == Task::kBoxesOnly && config.selection.has_nms),
                    "coding ", json["coding"], " requires extra \"none\" and head.has_nms, got ",
                    json["extra"], " and ", head["has_nms"]);
  const int64_t anchors_per_level =
      encoding == BoxEncoding::kAnchors ? config.anchors_per_cell() : 1;
  for (const Level& level : config.levels) {
    TORCH_CHECK_VALUE(std::ssize(level.anchors) == anchors_per_level, "level ", level.name,
                      " must have ", anchors_per_level, " anchors, got ", level.anchors.size());
    TORCH_CHECK_VALUE(level.stride.height == level.stride.width, "level ", level.name,
                      " must have the same stride in y and x, got ", level.stride);
  }
  return config;
}

ops::YoloDecodeOptions YoloConfig::make_decode_options() const {
  ops::YoloDecodeOptions options{
      box_encoding, {}, {}, selection.score_threshold, angle_uses_sigmoid};
  for (const Level& level : levels) {
    options.strides.push_back(level.stride.height);
    for (const auto& [x1, y1, x2, y2] : level.anchors)
      options.anchors.insert(options.anchors.end(), {x2 - x1, y2 - y1});
  }
  return options;
}

}  // namespace nopad::detection
