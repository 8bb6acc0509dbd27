#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include <nopad/detection/errors.h>

namespace nopad::detection {

inline constexpr int kFormatVersion = 4;

/// The contents of a safetensors file that nopad wrote. See docs/model-format.md.
struct ModelFile {
  std::map<std::string, std::string> metadata;
  std::map<std::string, at::Tensor> tensors;

  /// Reads and validates a file, and applies `upgrade_model_file`. Error messages include `path`.
  static ModelFile read(const std::filesystem::path& path);
  /// Does the same as `read` for a file that is already in memory.
  static ModelFile parse(std::span<const std::byte> bytes);

  const std::string& get_metadata(const std::string& key) const;
};

/// Checks the format version, and adds the config values that were implicit in older versions.
ModelFile upgrade_model_file(ModelFile file);

}  // namespace nopad::detection
