#include <algorithm>
#include <charconv>
#include <ranges>

#include <nopad/detection/app/detect_options.h>
#include <nopad/detection/app/output_file.h>
#include <nopad/detection/app/overwrite_guard.h>
#include <nopad/detection/class_selection.h>

namespace nopad::app {
namespace {

bool is_existing_path(const std::string& value) {
  std::error_code error;
  return fs::exists(value, error);
}

/// Whether `value` is clearly a path. A bare word may be a class name even if such a path exists.
bool is_unambiguous_input(const std::string& value) {
  return has_common_image_extension(value) || has_rare_image_extension(value) ||
         has_video_extension(value) ||
         (value.size() > 1 && value.contains('/') && is_existing_path(value));
}

void extract_trailing_images(std::vector<fs::path>& images, ValuesByFlag& values_by_flag) {
  for (auto& [flag, values] : values_by_flag) {
    size_t count = values.size();
    while (count > 1 && is_unambiguous_input(values[count - 1])) --count;
    images.insert(images.end(), values.begin() + count, values.end());
    values.resize(count);
  }
  if (!images.empty()) return;
  std::string hint;
  for (auto& [flag, values] : values_by_flag) {
    if (values.size() < 2) continue;
    if (values.back() == "-" || is_existing_path(values.back())) {
      images.emplace_back(values.back());
      values.pop_back();
    } else {
      hint += c10::str("; \"", values.back(), "\", the last value of ", flag,
                       ", is not a file or directory");
    }
  }
  TORCH_CHECK_VALUE(!images.empty(), "no images were given", hint);
  TORCH_CHECK_VALUE(images.size() == 1, "either ", images[0], " or ", images[1],
                    " could be the input; pass the images last, after --");
}

/// Each value is a number, or a fraction such as 1/255.
std::vector<double> parse_flag_numbers(const std::string& flag, ValuesByFlag& values_by_flag) {
  std::vector<double> numbers;
  for (const std::string& value : values_by_flag[flag]) {
    const char* end = value.data() + value.size();
    double numerator = 0, denominator = 1;
    auto result = std::from_chars(value.data(), end, numerator);
    if (result.ec == std::errc() && *result.ptr == '/')
      result = std::from_chars(result.ptr + 1, end, denominator);
    TORCH_CHECK_VALUE(result.ec == std::errc() && result.ptr == end && denominator != 0, flag,
                      " must be a number, or a fraction such as 1/255, got ", value);
    numbers.push_back(numerator / denominator);
  }
  return numbers;
}

/// Whether nopad wrote `file`: it is named NAME.boxes.* or NAME.cropN.*, and has the JPEG marker.
bool is_generated_image(const fs::path& file) {
  std::string suffix = file.stem().extension().string();
  suffix.erase(suffix.find_last_not_of("-0123456789") + 1);
  return (suffix == ".boxes" || suffix == ".crop") && sniff_file(file).has_nopad_marker;
}

}  // namespace

std::vector<FlagSpec> get_detect_flags() {
  return {{"--json", "FILE", "write the detections to this file, or - for stdout"},
          {"--format", "", "the JSON format (default: nopad)", false, {"nopad", "coco", "jsonl"}},
          {"--annotations", "FILE", "COCO JSON with the image ids (default: from the file names)"},
          {"--draw", "DIR", "write annotated images to this directory"},
          {"--labels", "DIR", "write YOLO labels to this directory, for nopad train"},
          {"--crops", "DIR", "write an image of each object to this directory"},
          {"--classes", "NAME", "detect only the classes of these names (default: all)", true},
          {"--class-names", "NAME", "the names, or a class list file (default: the model's)", true},
          {"--mean", "X", "subtracted from pixel values from 0 to 1 (default: the model's)", true},
          {"--std", "X", "divides the values after --mean (default: the model's)", true},
          {"--channel-order", "", "the input order (default: the model's)", false, {"rgb", "bgr"}}};
}

void DetectOptions::parse_flags(ValuesByFlag values_by_flag) {
  extract_trailing_images(images, values_by_flag);
  const auto get_value = [&](const std::string& flag) {
    const std::vector<std::string>& values = values_by_flag[flag];
    return values.empty() ? std::nullopt : std::optional(values.front());
  };
  json_path = get_value("--json").transform(resolve_output_path);
  json_format = get_value("--format");
  annotations_path = get_value("--annotations");
  drawing_directory = get_value("--draw");
  label_directory = get_value("--labels");
  crop_directory = get_value("--crops");
  channel_order = get_value("--channel-order");
  classes = values_by_flag["--classes"];
  class_names = resolve_class_names(values_by_flag["--class-names"], read_yaml_names);
  if (class_names != values_by_flag["--class-names"]) class_names_path = get_value("--class-names");
  mean = parse_flag_numbers("--mean", values_by_flag);
  std = parse_flag_numbers("--std", values_by_flag);
}

void DetectOptions::find_files(bool is_recursive) {
  const std::vector<fs::path> inputs = expand_stdin_paths(images);
  files = find_images(inputs, {drawing_directory.value_or(""), crop_directory.value_or("")},
                      is_recursive);
  // Write no labels for nopad's crops and drawings: training skips those images, and would reject
  // their label files.
  if (label_directory && !std::ranges::all_of(files, is_generated_image)) {
    const std::set<fs::path> explicit_files(inputs.begin(), inputs.end());
    std::erase_if(files, [&](const fs::path& file) {
      return !explicit_files.contains(file) && is_generated_image(file);
    });
  }
  relative_paths = compute_relative_paths(files, inputs);
}

double DetectOptions::get_threshold(const Detector& detector) const {
  return threshold.value_or(detector.best_threshold().value_or(kDefaultThreshold));
}

std::vector<int64_t> DetectOptions::select_labels(const Detector& detector) const {
  if (classes.empty()) {
    const int64_t first_label = detection::get_first_class_label(detector, fold_text);
    return std::views::iota(first_label, std::ssize(detector.categories())) |
           std::ranges::to<std::vector>();
  }
  std::vector<int64_t> labels;
  for (const int64_t label : detection::find_class_labels(classes, detector, fold_text)) {
    if (!std::ranges::contains(labels, label)) labels.push_back(label);
  }
  return labels;
}

Detector DetectOptions::configure_detector(const Detector& detector) const {
  Detector configured = classes.empty() ? detector : detector.with_labels(select_labels(detector));
  const double min_score = get_threshold(detector);
  if (detector.best_threshold() && min_score < detector.score_threshold())
    configured = configured.with_score_threshold(min_score);
  // An object that the detection limit omits from a label file would be trained as background.
  if ((label_directory || crop_directory) && !detections_per_image)
    configured = configured.without_detection_limit(min_score);
  return configured;
}

bool DetectOptions::is_json_path(const fs::path& path) const {
  return json_path && json_path->filename() == path.filename() &&
         fs::weakly_canonical(fs::absolute(*json_path)) == fs::weakly_canonical(fs::absolute(path));
}

}  // namespace nopad::app
