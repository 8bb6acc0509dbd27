#pragma once

#include <span>

#include <nopad/detection/app/detect_options.h>
#include <nopad/detection/app/label_sources.h>

namespace nopad::app {

/// Writes the YOLO label files of --labels, one per image. Existing files are never replaced,
/// because a user may have edited them. A class list, such as classes.txt, maps class ids to names.
class LabelFiles {
 public:
  /// Finds the class list that applies to each image's label file, and writes nothing. Throws
  /// c10::ValueError if two images map to one label path, or if a class list is incompatible.
  LabelFiles(const DetectOptions& options, const Detector& detector);

  /// Writes classes.txt, if the directory needs a class list.
  void create_class_list() const;

  /// Returns a warning for each class list that lacks some of the model's classes.
  std::vector<std::string> describe_omitted_classes() const;

  /// Whether `options.files[index]` has a label file. Throws c10::ValueError if that file was
  /// written for an image whose fingerprint is not `source`. Any thread may call this.
  bool has_label_file(size_t index, const SourceId& source);

  /// Returns false, and writes nothing, if the image has a label file.
  bool write(size_t index, const SourceId& source, Size size,
             std::span<const Detection> detections);

 private:
  struct ClassMapping {
    fs::path list_path;
    fs::file_time_type list_write_time;
    std::map<int64_t, int64_t> class_ids;  // model class id -> class list id
    std::vector<std::string> omitted_names;
  };

  fs::path get_label_path(size_t index) const;
  void check_paths_distinct() const;
  /// Uses the nearest class list at or above `subdirectory`, which is relative to `directory_`.
  ClassMapping& find_mapping(const fs::path& subdirectory);
  ClassList choose_top_level_list();
  ClassMapping match_classes(const ClassList& list) const;
  void reload_if_modified(ClassMapping& mapping) const;

  const DetectOptions* options_;
  fs::path directory_;
  std::vector<int64_t> model_class_ids_;  // one for each selected class
  std::vector<std::string> names_;        // parallel to model_class_ids_
  std::optional<std::string> new_list_text_;
  std::map<fs::path, ClassMapping> mappings_;  // by the list's path
  std::map<fs::path, ClassMapping*> mapping_by_subdirectory_;
  LabelSources sources_;  // records which image each label file was written for
};

}  // namespace nopad::app
