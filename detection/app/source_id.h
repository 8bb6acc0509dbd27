#pragma once

#include <string_view>

#include <nopad/detection/app/file_search.h>

namespace nopad::app {

/// Identifies the image or video that an output was made from, so that a later run can distinguish
/// it from another file of the same name. Each member is a hash of kHashLength hexadecimal digits.
struct SourceId {
  std::string content_hash, path_hash;
};

inline constexpr size_t kHashLength = 16;

/// 64-bit FNV-1a. Output files store these hashes, so the function must not change.
std::string compute_hash(std::string_view bytes);

/// Reads the entire file. A pipe cannot be read twice, so it gets a random `content_hash`.
SourceId compute_source_id(const fs::path& path);

}  // namespace nopad::app
