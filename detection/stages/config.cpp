#include <algorithm>

#include <nopad/detection/detector.h>
#include <nopad/detection/stages/config_json.h>

void nopad::ops::from_json(const nlohmann::json& json, BoxCoderConfig& coder) {
  json.at("weights").get_to(coder.weights);
  json.at("max_log_ratio").get_to(coder.max_log_ratio);
}

namespace nopad::detection {
namespace {

void check_config_size(const std::string& key, std::optional<Size> size) {
  if (!size) return;
  check_range(key, size->height, 1, kMaxShortSide);
  check_range(key, size->width, 1, kMaxShortSide);
}

}  // namespace

void check_transform(const TransformConfig& transform) {
  TORCH_CHECK_VALUE(!transform.min_sizes.empty(), "transform.min_sizes must not be empty");
  for (const int64_t size : transform.min_sizes)
    check_range("transform.min_sizes", size, 1, kMaxShortSide);
  // A huge max_size is a common way to disable the limit.
  check_range("transform.max_size", transform.max_size, 1, INT64_MAX);
  check_config_size("transform.fixed_size", transform.fixed_size);
  check_config_size("transform.fits_in", transform.letterbox_size);
  check_config_size("transform.canvas_size", transform.padded_size);
  check_range("size_divisible", transform.size_divisible, 1, 1024);
  check_range("transform.size_multiple", transform.size_multiple, 1, 1024);
  check_range("transform.max_size_multiple", transform.max_size_multiple, 1, 1024);
  check_range("transform.border", transform.letterbox.pad_value.value_or(0), 0, 1);
  check_tile_size(transform.tile_size);
  check_range("white", transform.white_level.value_or(1), 1, 0x1p64);
  const size_t channel_count = transform.mean.size();
  check_range("the number of channels in transform.mean", channel_count, 1, 1024);
  TORCH_CHECK_VALUE(
      transform.std.size() == channel_count && !std::ranges::contains(transform.std, 0),
      "transform.std must have a non-zero value for each of the ", channel_count, " channels, got ",
      c10::ArrayRef(transform.std));
  TORCH_CHECK_VALUE(!transform.is_bgr || channel_count == 3 || channel_count == 4,
                    "channel_order needs a model of 3 or 4 channels, got ", channel_count);
}

TransformConfig read_transform(const nlohmann::json& json) {
  TransformConfig transform;
  json.at("min_sizes").get_to(transform.min_sizes);
  json.at("max_size").get_to(transform.max_size);
  json.at("resize_in_training").get_to(transform.resize_in_training);
  json.at("size_divisible").get_to(transform.size_divisible);
  json.at("mean").get_to(transform.mean);
  json.at("std").get_to(transform.std);
  read_optional_key(json, "fits_in", transform.letterbox_size);
  read_optional_key(json, "rounds_sides", transform.rounds_to_nearest);
  read_optional_key(json, "rounds_short_side", transform.rounds_short_side);
  read_optional_key(json, "size_multiple", transform.size_multiple);
  read_optional_key(json, "max_size_multiple", transform.max_size_multiple);
  read_optional_key(json, "antialias", transform.antialias);
  read_optional_key(json, "canvas_size", transform.padded_size);
  read_optional_key(json, "is_centred", transform.letterbox.is_centered);
  read_optional_key(json, "border", transform.letterbox.pad_value);
  read_optional_key(json, "tile", transform.tile_size);
  read_optional_key(json, "white", transform.white_level);
  transform.is_bgr = parse_channel_order(json.value("channel_order", "rgb")) == ChannelOrder::kBgr;
  if (const auto size = json.at("fixed_size").get<std::vector<int64_t>>(); !size.empty()) {
    TORCH_CHECK_VALUE(size.size() == 2, "transform.fixed_size must be [] or [height, width], got ",
                      c10::ArrayRef(size));
    transform.fixed_size = Size{size[0], size[1]};
  }
  check_transform(transform);
  return transform;
}

void from_json(const nlohmann::json& json, Config::Level& level) {
  json.at("name").get_to(level.name);
  json.at("stride").get_to(level.stride);
  json.at("anchors").get_to(level.anchors);
  check_config_size("a level's stride", level.stride);
  check_range("the number of anchors in a cell", level.anchors.size(), 1, 1024);
}

void read_shared_config(const nlohmann::json& json, Config& config) {
  config.transform = read_transform(json.at("transform"));
  json.at("levels").get_to(config.levels);
  json.at("anchors_at_true_strides").get_to(config.anchors_at_true_strides);
  check_range("the number of levels", config.levels.size(), 1, 16);
  config.requires_fixed_size = config.transform.padded_size.has_value();
}

SelectionOptions read_selection(const nlohmann::json& json, const std::string& object_key,
                                bool has_nms) {
  SelectionOptions selection;
  selection.has_nms = has_nms;
  json.at(object_key).at("score_threshold").get_to(selection.score_threshold);
  json.at(object_key).at("detections_per_image").get_to(selection.detections_per_image);
  if (has_nms) json.at(object_key).at("nms_threshold").get_to(selection.nms_threshold);
  check_range(object_key + ".nms_threshold", selection.nms_threshold, 0, 1);
  check_range(object_key + ".detections_per_image", selection.detections_per_image, 0, kMaxBoxes);
  return selection;
}

void SelectionOverrides::apply_to(SelectionOptions& selection) const {
  selection.score_threshold = score_threshold.value_or(selection.score_threshold);
  selection.nms_threshold = nms_threshold.value_or(selection.nms_threshold);
  selection.detections_per_image = detections_per_image.value_or(selection.detections_per_image);
  selection.is_multi_label = is_multi_label;
  selection.labels = labels;
  selection.always_keep_score = always_keep_score;
}

void check_tile_size(int64_t tile_size) {
  constexpr int64_t kMinTileSize = 32;  // a smaller tile cannot contain a detectable object
  if (tile_size != 0) check_range("tile", tile_size, kMinTileSize, Layout::kMaxSide);
}

int64_t compute_default_max_size(int64_t min_size, int64_t model_max_size) {
  constexpr int64_t kMaxAspectRatio = 4;
  return std::max(model_max_size, kMaxAspectRatio * std::min(min_size, kMaxShortSide));
}

Config Config::from_json(std::string_view text) {
  Config config;
  read_shared_config(parse_json(text), config);
  return config;
}

}  // namespace nopad::detection
