#include <c10/util/Exception.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <utility>

#include <nopad/detection/app/class_list.h>
#include <nopad/detection/app/output_file.h>
#include <nopad/detection/app/overwrite_guard.h>

namespace nopad::app {
namespace {

using namespace std::string_view_literals;

// Existing output files contain these markers, so they must not change.
constexpr std::string_view kNopadMarker = "drawn by nopad", kSourceMarkerPrefix = "nopad source ";
constexpr size_t kSourceMarkerLength = kSourceMarkerPrefix.size() + 2 * kHashLength;

std::string make_source_marker(const SourceId& source) {
  return std::string(kSourceMarkerPrefix) + source.content_hash + source.path_hash;
}

SourceId find_source_marker(const std::string& bytes) {
  const size_t offset = bytes.find(kSourceMarkerPrefix);
  if (offset == bytes.npos || offset + kSourceMarkerLength > bytes.size()) return {};
  const size_t start = offset + kSourceMarkerPrefix.size();
  return {bytes.substr(start, kHashLength), bytes.substr(start + kHashLength, kHashLength)};
}

/// A JPEG comment segment: its COM marker, its big-endian length and its text.
std::string make_comment_segment(std::string_view text) {
  const size_t length = text.size() + 2;
  return std::string{'\xFF', '\xFE', static_cast<char>(length >> 8), static_cast<char>(length)}
      .append(text);
}

/// The device and inode numbers of a regular file.
std::optional<std::pair<uint64_t, uint64_t>> get_file_id(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return std::pair(status.st_dev, status.st_ino);
}

/// An empty .txt file is a YOLO label file (no objects) if its directory looks like a YOLO dataset.
bool is_empty_label_file(const fs::path& file, std::string_view header) {
  if (!has_extension(file, {".txt"}) || !strip_whitespace(header).empty()) return false;
  std::error_code error;
  const auto indicates_labels = [&](const fs::directory_entry& entry) {
    const fs::path& path = entry.path();
    return entry.is_regular_file(error) &&
           (has_class_list_name(path) || is_label_file(path) ||
            (has_common_image_extension(path) && path.stem() == file.stem()));
  };
  return std::ranges::any_of(fs::directory_iterator(file.parent_path(), error), indicates_labels);
}

FileType detect_file_type(const fs::path& file, std::string_view header) {
  // A safetensors file starts with a little-endian 64-bit length, followed by a JSON object.
  if (header.size() > 8 && header.substr(4, 5) == "\0\0\0\0{"sv) return FileType::kModel;
  if (header.starts_with("PK") && header.contains("data.pkl")) return FileType::kCheckpoint;
  if (header.starts_with("\xFF\xD8")) return FileType::kImage;
  if (!header.empty()) {
    if (has_common_image_extension(file) || has_rare_image_extension(file)) return FileType::kImage;
    if (has_video_extension(file)) return FileType::kVideo;
  }
  if (header.contains('\0')) return FileType::kBinary;
  // Check for nopad's JSON results first, because they can contain the annotation keys below.
  for (const char* prefix : {"[\n{\"file\"", "[\n{\"image_id\"", "{\"file\"", "{\"AP\""}) {
    if (header.starts_with(prefix)) return FileType::kText;
  }
  // These occur in COCO, Label Studio, Pascal VOC and YOLO files.
  for (const char* key :
       {"\"images\"", "\"annotations\"", "\"categories\"", "<annotation", "\nnames:"}) {
    if (header.contains(key)) return FileType::kLabels;
  }
  const fs::path target = fs::canonical(file);
  const bool is_yolo_file =
      header.starts_with("names:") ||
      (has_extension(target, {".yaml", ".yml"}) && header.contains("names")) ||
      has_class_list_name(target) || has_extension(target, {".names"}) ||
      starts_with_label_row(header) || is_empty_label_file(target, header);
  return is_yolo_file ? FileType::kLabels : FileType::kText;
}

}  // namespace

FileInfo sniff_file(const fs::path& path) {
  if (!get_file_id(path)) return {};
  const std::string header = read_file_header(path);
  FileInfo info{detect_file_type(path, header), header.contains(make_comment_segment(kNopadMarker)),
                find_source_marker(header)};
  if (has_video_extension(path)) {
    std::string trailer(kSourceMarkerLength, '\0');
    std::ifstream stream(path, std::ios::binary);
    stream.seekg(-std::ssize(trailer), std::ios::end).read(trailer.data(), std::ssize(trailer));
    info.source = find_source_marker(trailer);
  }
  return info;
}

std::string add_nopad_marker(std::string jpeg, const std::optional<SourceId>& source) {
  std::string segments = make_comment_segment(kNopadMarker);
  if (source) segments += make_comment_segment(make_source_marker(*source));
  // JFIF and EXIF require their segment to stay first. Its length is in bytes 4 and 5.
  const size_t first_length =
      256 * static_cast<uint8_t>(jpeg.at(4)) + static_cast<uint8_t>(jpeg.at(5));
  return jpeg.insert(4 + first_length, segments);
}

std::string make_video_marker(const SourceId& source) {
  constexpr size_t kBoxHeaderLength = 8;  // a big-endian 32-bit length, and the box type
  return std::string(3, '\0') + static_cast<char>(kBoxHeaderLength + kSourceMarkerLength) + "free" +
         make_source_marker(source);
}

OverwriteGuard::OverwriteGuard(const std::vector<fs::path>& inputs) {
  const auto add_input = [&](const fs::path& input) {
    if (const auto id = get_file_id(input)) inputs_.emplace(*id, input);
  };
  for (const fs::path& input : inputs) {
    add_input(input);
    std::error_code error;  // an input may be a directory, such as a model from transformers
    for (const auto& entry : fs::directory_iterator(input, error)) add_input(entry.path());
  }
}

void OverwriteGuard::check(const fs::path& output, FileType type) const {
  std::error_code error;
  TORCH_CHECK_VALUE(!fs::is_directory(output, error), output.string(),
                    " is a directory; pass a file path");
  const auto id = get_file_id(output);
  if (!id) return;
  const auto input = inputs_.find(*id);
  TORCH_CHECK_VALUE(input == inputs_.end(), output.string(), " would replace the input ",
                    input->second.string(), "; choose another output path");
  if (is_special_file(output)) return;
  constexpr std::array kTypeNames = {"text",    "labels",       "an image",   "a video",
                                     "a model", "a checkpoint", "binary data"};
  const FileType existing_type = sniff_file(output).type;
  TORCH_CHECK_VALUE(existing_type == type || existing_type == FileType::kText, output.string(),
                    " contains ", kTypeNames.at(std::to_underlying(existing_type)),
                    ", which would be lost; choose another output path, or remove the file");
}

}  // namespace nopad::app
