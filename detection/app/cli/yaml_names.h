#pragma once

#include <nopad/detection/app/class_list.h>

namespace nopad::app {

/// Implements ReadYamlNames with libyaml. Every scalar stays a string, even `no` and `010`.
std::optional<YamlNames> read_yaml_names(const fs::path& path);

}  // namespace nopad::app
