#include <unistd.h>

#include <nopad/detection/app/json_writer.h>
#include <nopad/detection/app/overwrite_guard.h>
#include <nopad/detection/format/json.h>
#include <nopad/detection/stages/result_fields.h>

namespace nopad::app {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr std::string_view kListEnd = "\n]\n";

OrderedJson serialize_mask(const Detection& detection, Size size) {
  return {{"size", {size.height, size.width}}, {"counts", encode_mask(detection, size)}};
}

OrderedJson serialize_detection(const Detection& detection, const Category& category, Size size) {
  OrderedJson entry;
  for (const auto& field : detection::get_result_fields()) {
    if (field.json_key == nullptr) continue;
    if (const std::vector<double> values = field.get_values(detection); !values.empty())
      entry[field.json_key] = values;
  }
  entry["score"] = detection.score;
  entry["label"] = detection.label;
  std::visit([&](const auto& id) { entry["category_id"] = id; }, category.id);
  entry["name"] = category.name;
  if (!detection.box_mask.empty()) entry["mask"] = serialize_mask(detection, size);
  for (const Keypoint& point : detection.keypoints)
    entry["keypoints"].push_back({point.x, point.y, point.score});
  return entry;
}

OrderedJson serialize_coco_result(const Detection& detection, Size size,
                                  const std::string& image_id, const std::string& category_id) {
  const double width = double{detection.x2} - detection.x1;
  const double height = double{detection.y2} - detection.y1;
  OrderedJson entry = {{"image_id", OrderedJson::parse(image_id)},
                       {"category_id", OrderedJson::parse(category_id)},
                       {"bbox", {detection.x1, detection.y1, width, height}},
                       {"score", detection.score}};
  if (!detection.box_mask.empty()) entry["segmentation"] = serialize_mask(detection, size);
  for (const Keypoint& point : detection.keypoints) {
    for (const float value : {point.x, point.y, 1.0F}) entry["keypoints"].push_back(value);
  }
  return entry;
}

}  // namespace

JsonResultWriter::JsonResultWriter(const Detector& detector, const std::optional<fs::path>& path,
                                   std::optional<CocoIds> coco_ids, bool is_json_lines)
    : categories_(detector.categories()),
      coco_ids_(std::move(coco_ids)),
      is_json_lines_(is_json_lines) {
  if (!path) return;
  path_ = *path;
  fs::create_directories(fs::absolute(path_).parent_path());
  file_ = std::make_unique<OutputFile>(path_);
  if (is_json_lines_) {
    file_->rename_to_target();
  } else {
    file_->write("[");
  }
}

std::vector<std::string> JsonResultWriter::add_image(const ImageInfo& image,
                                                     const std::vector<Detection>& detections) {
  std::vector<std::string> entries;
  if (!file_) return entries;
  if (coco_ids_) {
    const auto& image_id = coco_ids_->image_ids.at(image.file_index);
    TORCH_CHECK_VALUE(image_id, image_id.error());
    for (const Detection& detection : detections) {
      entries.push_back(dump_json(serialize_coco_result(
          detection, image.size, *image_id, coco_ids_->category_ids.at(detection.label))));
    }
  } else {
    OrderedJson entry = {{"file", image.path.string()}};
    if (image.frame) entry.update({{"frame", image.frame->index}, {"time", image.frame->seconds}});
    entry.update({{"width", image.size.width}, {"height", image.size.height}});
    entry["detections"] = OrderedJson::array();
    for (const Detection& detection : detections) {
      entry["detections"].push_back(
          serialize_detection(detection, categories_.at(detection.label), image.size));
    }
    if (!image.warnings.empty()) entry["warnings"] = image.warnings;
    entries.push_back(dump_json(entry));
  }
  for (const std::string& entry : entries) add_entry(entry);
  return entries;
}

void JsonResultWriter::add_error(const fs::path& path, const std::string& message) {
  // COCO's results format cannot represent an error.
  if (!coco_ids_) add_entry(dump_json(OrderedJson{{"file", path.string()}, {"error", message}}));
}

void JsonResultWriter::add_entry(const std::string& json) {
  // If the write throws, `file_` stays null, which discards the invalid JSON.
  if (std::unique_ptr<OutputFile> file = std::move(file_)) {
    const char* separator = std::exchange(is_empty_, false) ? "\n" : ",\n";
    file->write(is_json_lines_ ? json + '\n' : separator + json);
    file_ = std::move(file);
  }
}

void JsonResultWriter::finish() {
  const std::unique_ptr<OutputFile> file = std::move(file_);
  if (!file) return;
  if (!is_json_lines_) file->write(kListEnd);
  if (const auto descriptor = file->temp_file_descriptor()) fsync(*descriptor);
  try {
    if (!file->rename_if_absent())
      OverwriteGuard(std::vector<fs::path>()).check(path_, FileType::kText);
  } catch (const c10::ValueError&) {
    TORCH_CHECK_VALUE(false, "another file was saved as ", path_.string(),
                      " during the run, so the results are in ",
                      file->keep_temp_file().value_or("").string());
  }
  file->commit();
}

std::optional<fs::path> JsonResultWriter::abort() {
  const std::unique_ptr<OutputFile> file = std::move(file_);
  if (!file || is_json_lines_) return std::nullopt;
  try {
    file->write(kListEnd);
  } catch (const fs::filesystem_error&) {
    return std::nullopt;  // the caller reports the error that aborted the run
  }
  return is_empty_ ? std::nullopt : file->keep_temp_file();
}

}  // namespace nopad::app
