// Helpers for parsing detector configs. The JSON keys are part of the model file format.
#pragma once

#include <nopad/detection/format/json.h>
#include <nopad/detection/stages/config.h>

namespace nopad::ops {
void from_json(const nlohmann::json& json, BoxCoderConfig& coder);
}

namespace nopad::detection {

/// Reads `json[key]` into `member`, which keeps its value if the key is absent.
template <typename T>
void read_optional_key(const nlohmann::json& json, const char* key, T& member) {
  if (json.contains(key)) json[key].get_to(member);
}

template <typename T>
void read_optional_key(const nlohmann::json& json, const char* key, std::optional<T>& member) {
  if (json.contains(key)) json[key].get_to(member.emplace());
}

/// Returns the enumerator that `json[key]` names. `names` are in the order of the enumerators.
template <typename Enum>
Enum read_enum_key(const nlohmann::json& json, const char* key,
                   const std::vector<std::string>& names) {
  const auto name = json.at(key).get<std::string>();
  const auto match = std::ranges::find(names, name);
  TORCH_CHECK_VALUE(match != names.end(), key, " must be one of ", c10::Join(", ", names),
                    ", got \"", name, '"');
  return static_cast<Enum>(match - names.begin());
}

TransformConfig read_transform(const nlohmann::json& json);
void read_shared_config(const nlohmann::json& json, Config& config);

/// Reads the thresholds and "detections_per_image" from `json[object_key]`.
SelectionOptions read_selection(const nlohmann::json& json, const std::string& object_key,
                                bool has_nms = true);

}  // namespace nopad::detection
