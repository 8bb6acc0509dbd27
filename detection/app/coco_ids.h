#pragma once

#include <expected>

#include <nopad/detection/app/file_search.h>
#include <nopad/detection/class_names.h>

namespace nopad::app {

/// Tools write one id as 7, 7.0 and "7" within a file. Returns the same key for each of these JSON
/// or Python literals.
std::string normalize_coco_id(std::string_view literal);

/// The image and category ids for COCO result files, each serialized as JSON.
struct CocoIds {
  /// With `annotations`, image ids are looked up by path and category ids by class name.
  CocoIds(const std::vector<fs::path>& files, const Detector& detector,
          const std::optional<fs::path>& annotations, const detection::FoldTextFunction& fold_text);

  /// image_ids[i] is the id of files[i], or an error message if that file has no unique id.
  std::vector<std::expected<std::string, std::string>> image_ids;
  std::vector<std::string> category_ids;  // indexed by the model's label
};

}  // namespace nopad::app
