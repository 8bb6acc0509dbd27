#pragma once

#include <nopad/detection/app/coco_ids.h>
#include <nopad/detection/app/output_file.h>

namespace nopad::app {

/// Serializes an nlohmann JSON value on one line. Invalid UTF-8, as in a file name, is replaced.
template <typename Json>
std::string dump_json(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Writes the output of --json, with one entry on each line.
class JsonResultWriter {
 public:
  /// With `coco_ids`, entries are in COCO's results format. With `is_json_lines` they are not
  /// enclosed in a list, and the file can be read while it grows. Without a `path` nothing is
  /// written. Throws if the file cannot be created.
  JsonResultWriter(const Detector& detector, const std::optional<fs::path>& path,
                   std::optional<CocoIds> coco_ids, bool is_json_lines);

  struct FramePosition {
    int64_t index;
    double seconds;
  };

  struct ImageInfo {
    size_t file_index;  // in DetectOptions::files
    const fs::path& path;
    Size size;
    const std::vector<std::string>& warnings;
    std::optional<FramePosition> frame{};  // set for a video
  };

  /// Returns the entries that it wrote.
  std::vector<std::string> add_image(const ImageInfo& image,
                                     const std::vector<Detection>& detections);
  void add_error(const fs::path& path, const std::string& message);
  /// Adds an entry that another rank or an earlier run serialized.
  void add_entry(const std::string& json);
  /// Closes the list and renames the temporary file to `path`. Throws c10::ValueError, and keeps
  /// the temporary file, if OverwriteGuard rejects a file that was created at `path` during the
  /// run.
  void finish();
  /// Closes the JSON list after a failure. Returns the temporary file, if it has at least one
  /// entry.
  std::optional<fs::path> abort();

 private:
  std::vector<Category> categories_;
  std::optional<CocoIds> coco_ids_;
  fs::path path_;
  std::unique_ptr<OutputFile> file_;
  bool is_json_lines_, is_empty_ = true;
};

}  // namespace nopad::app
