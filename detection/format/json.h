#pragma once

#include <nlohmann/json.hpp>

#include <string_view>

#include <nopad/nested/layout.h>

namespace nopad {

inline void from_json(const nlohmann::json& json, Size& size) {
  size = {json.at(0).get<int64_t>(), json.at(1).get<int64_t>()};
}

inline void to_json(nlohmann::json& json, const Size& size) { json = {size.height, size.width}; }

/// Parses untrusted JSON. Rejects nesting so deep that copying the result could overflow the stack.
nlohmann::json parse_json(std::string_view text);

}  // namespace nopad
