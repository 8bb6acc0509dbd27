// Migrates the metadata of older model files to the current format.
#include <cmath>

#include <nopad/detection/format/json.h>
#include <nopad/detection/format/model_file.h>

namespace nopad::detection {
namespace {

int parse_format_version(const ModelFile& file) {
  TORCH_CHECK_VALUE(
      file.metadata.contains("format") && file.get_metadata("format") == "nopad",
      "a safetensors file, but not a nopad model: write one with nopad.save or nopad convert");
  const std::string& text = file.get_metadata("format_version");
  int version = kFormatVersion;
  while (version > 0 && text != std::to_string(version)) --version;
  TORCH_CHECK_VALUE(version > 0, "format version ", text,
                    " needs a newer nopad; this release reads versions up to ", kFormatVersion);
  return version;
}

/// Before version 3, a ROI pooler used each FPN level's stride, rounded to a power of two.
void add_pooler_strides(nlohmann::json& pooler, const nlohmann::json& fpn_levels) {
  nlohmann::json strides = nlohmann::json::array();
  for (const nlohmann::json& level_name : pooler.at("levels")) {
    for (const nlohmann::json& level : fpn_levels) {
      if (level.at("name") != level_name) continue;
      const double stride =
          std::exp2(std::round(std::log2(level.at("stride").at(0).get<double>())));
      strides.push_back({stride, stride});
    }
  }
  pooler.emplace("strides", strides);
}

std::string upgrade_config_to_version_3(const std::string& text) {
  nlohmann::json config = parse_json(text);
  // If true, anchors are spaced by the network's strides, instead of by image size / feature size.
  config.emplace("anchors_at_true_strides", config.at("transform").at("size_divisible") == 1);
  for (const char* path : {"/box/pooler", "/mask_pooler", "/keypoint_pooler"}) {
    const nlohmann::json::json_pointer pooler_pointer(path);
    if (config.contains(pooler_pointer))
      add_pooler_strides(config[pooler_pointer], config.at("levels"));
  }
  return config.dump();
}

}  // namespace

ModelFile upgrade_model_file(ModelFile file) {
  if (parse_format_version(file) < 3) {
    file.metadata.emplace("family", "rcnn");
    file.metadata["config"] = with_error_context(
        "config", [&] { return upgrade_config_to_version_3(file.get_metadata("config")); });
  }
  return file;
}

}  // namespace nopad::detection
