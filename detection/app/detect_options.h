// The options of `nopad detect` and `nopad-detect`.
#pragma once

#include <nopad/detection/app/class_list.h>
#include <nopad/detection/class_names.h>

namespace nopad::app {

/// A command-line flag that both commands register. `DetectOptions::parse_flags` parses its values.
struct FlagSpec {
  std::string name, metavar, help;
  bool is_list = false;
  std::vector<std::string> choices{};
};

std::vector<FlagSpec> get_detect_flags();

using ValuesByFlag = std::map<std::string, std::vector<std::string>>;

/// The score threshold for printing and drawing, if the model has no `best_threshold`.
inline constexpr double kDefaultThreshold = 0.5;

struct DetectOptions {
  /// Sets the options of `get_detect_flags`. A list flag consumes every argument up to the next
  /// flag, so this also moves trailing images, as in `--classes cat dog photos`, to `images`.
  /// `read_yaml_names` must be set. Throws c10::ValueError if there are no images.
  void parse_flags(ValuesByFlag values_by_flag);

  /// Sets `files` and `relative_paths` from `images`.
  void find_files(bool is_recursive);

  /// Returns the minimum score for printed, drawn and cropped detections, and for label files.
  double get_threshold(const Detector& detector) const;

  /// Returns the model's labels for `classes` without duplicates, or all labels if it is empty.
  std::vector<int64_t> select_labels(const Detector& detector) const;

  /// Applies `classes`, and lowers the score threshold or removes the detection limit if needed.
  Detector configure_detector(const Detector& detector) const;

  bool is_json_path(const fs::path& path) const;

  std::vector<fs::path> images;  // the positional arguments: files, directories, or "-" for stdin
  std::vector<fs::path> files;
  std::vector<fs::path> relative_paths;  // of `files`, mirrored in each output directory
  std::optional<fs::path> model_path, json_path, annotations_path, class_names_path;
  std::optional<fs::path> drawing_directory, label_directory, crop_directory;
  std::optional<std::string> json_format, channel_order;
  std::vector<std::string> classes, class_names;
  std::vector<double> mean, std;
  std::optional<double> threshold;
  std::optional<int64_t> detections_per_image;
  std::optional<int64_t> batch_pixels;       // counts decoded pixels, before resizing
  std::optional<int> threads;                // also limits the number of decoder threads
  int64_t shard_index = 0, shard_count = 1;  // each shard is a contiguous range of `files`
  std::string command_line;                  // only an identical command line resumes a run
  detection::FoldTextFunction fold_text;
  ReadYamlNames read_yaml_names;
};

}  // namespace nopad::app
