#include <c10/util/ScopeExit.h>

#include <cmath>
#include <format>
#include <fstream>
#include <ranges>

#include <nopad/detection/app/visualization_writer.h>

namespace nopad::app {
namespace {

/// Prevents path traversal through a class name, which comes from an untrusted model file.
std::string sanitize_directory_name(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char character) { return character < ' ' || character == '/'; }, '_');
  return name.empty() || name.starts_with('.') ? '_' + name : name;
}

/// Returns a copy of `pixels` [H, W, C] inside `box`, which is rounded outward and clipped.
at::Tensor crop_to_box(const at::Tensor& pixels, const Detection& box) {
  const auto slice = [](const at::Tensor& tensor, int64_t dim, double start, double end) {
    const auto size = static_cast<double>(tensor.size(dim));
    return tensor.slice(dim, static_cast<int64_t>(std::clamp(start, 0.0, size)),
                        static_cast<int64_t>(std::ceil(std::clamp(end, 0.0, size))));
  };
  return slice(slice(pixels, 0, box.y1, box.y2), 1, box.x1, box.x2)
      .clone(at::MemoryFormat::Contiguous);
}

/// Ignores the path hash: crops are training data, which a new image at that path must not replace.
bool is_crop_of(const fs::path& path, const SourceId& source) {
  return sniff_file(path).source.content_hash == source.content_hash;
}

/// Also accepts a matching path hash, so that a drawing is replaced when its source file changes.
bool is_drawing_of(const fs::path& path, const SourceId& source) {
  const SourceId recorded = sniff_file(path).source;
  return recorded.content_hash == source.content_hash || recorded.path_hash == source.path_hash;
}

}  // namespace

VisualizationWriter::VisualizationWriter(const DetectOptions& options)
    : options_(&options), guard_(std::vector<fs::path>()) {
  if (!options.drawing_directory && !options.crop_directory) return;
  guard_ = OverwriteGuard(options.files);
  std::map<fs::path, int> name_counts;
  for (fs::path path : options.relative_paths)
    preferred_copy_numbers_.push_back(++name_counts[path.replace_extension()]);
}

fs::path VisualizationWriter::get_relative_path(size_t index, const std::string& suffix,
                                                int copy_number) const {
  fs::path path = options_->relative_paths[index];
  path.replace_extension() += suffix;
  if (copy_number > 1) path += std::format("-{}", copy_number);
  return path += has_video_extension(options_->files[index]) ? ".mp4" : ".jpg";
}

fs::path VisualizationWriter::get_drawing_path(size_t index, int copy_number) const {
  return options_->drawing_directory.value_or("") / get_relative_path(index, ".boxes", copy_number);
}

fs::path VisualizationWriter::get_preferred_drawing_path(size_t index) const {
  return get_drawing_path(index, preferred_copy_numbers_[index]);
}

void VisualizationWriter::index_existing_crops() {
  constexpr std::string_view kSuffix = ".crop";
  for (const auto& class_directory :
       fs::directory_iterator(options_->crop_directory.value_or(""))) {
    std::error_code error;  // the entry may be a file
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(
             class_directory, fs::directory_options::skip_permission_denied, error)) {
      std::string key = entry.path().lexically_relative(class_directory).string();
      if (const size_t offset = key.rfind(kSuffix); offset != key.npos) {
        const size_t first_digit = offset + kSuffix.size();
        key.erase(first_digit, key.find_first_not_of("0123456789", first_digit) - first_digit);
        existing_crops_.emplace(key, entry.path());
      }
    }
  }
}

/// Returns one copy number for all crops of the image, unused by other images in every class.
int VisualizationWriter::choose_crop_copy_number(size_t index, const SourceId& source) {
  if (!std::exchange(has_indexed_crops_, true)) index_existing_crops();
  const auto has_same_source = [&](const auto& crop) { return is_crop_of(crop.second, source); };
  for (int number = 1;; ++number) {
    const auto [begin, end] =
        existing_crops_.equal_range(get_relative_path(index, ".crop", number));
    if (begin == end && number >= preferred_copy_numbers_[index]) return number;
    if (begin != end && std::all_of(begin, end, has_same_source)) return number;
  }
}

/// An earlier run that had the files in another order may have given the drawing a lower number.
int VisualizationWriter::choose_drawing_copy_number(size_t index, const SourceId& source) const {
  for (int number = 1; number < preferred_copy_numbers_[index]; ++number) {
    const fs::path path = get_drawing_path(index, number);
    if (!written_drawings_.contains(path) && is_drawing_of(path, source)) return number;
  }
  return preferred_copy_numbers_[index];
}

std::vector<fs::path> VisualizationWriter::write(size_t index, const SourceId& source,
                                                 const at::Tensor& pixels,
                                                 const std::vector<Detection>& detections,
                                                 const ClassMetadata& metadata,
                                                 const IoCallbacks& callbacks) {
  std::vector<fs::path> paths;
  if (!options_->drawing_directory && !options_->crop_directory) return paths;
  // Saves under the first copy number whose path is free or has an output of the same source.
  const auto save = [&](std::string jpeg, const fs::path& directory, const std::string& suffix,
                        int copy_number, const auto& is_output_of) {
    jpeg = add_nopad_marker(std::move(jpeg), source);
    for (;; ++copy_number) {
      fs::path path = directory / get_relative_path(index, suffix, copy_number);
      if (create_file(path, jpeg)) return path;
      if (!is_output_of(path, source)) continue;
      guard_.check(path, FileType::kImage);
      write_atomic(path, jpeg);
      return path;
    }
  };
  const at::Tensor rgb = convert_channels(pixels, 3);
  if (options_->crop_directory && !detections.empty()) {
    const int copy_number = choose_crop_copy_number(index, source);
    for (const auto& [rank, detection] : std::views::enumerate(detections)) {
      const at::Tensor crop = crop_to_box(rgb, detection);
      if (crop.numel() == 0) continue;
      const std::string class_name = sanitize_directory_name(metadata.names.at(detection.label));
      paths.push_back(save(callbacks.encode_jpeg(crop, {}), *options_->crop_directory / class_name,
                           std::format(".crop{}", rank + 1), copy_number, is_crop_of));
    }
    if (!paths.empty())
      existing_crops_.emplace(get_relative_path(index, ".crop", copy_number), paths.front());
  }
  if (options_->drawing_directory) {
    paths.push_back(save(callbacks.encode_jpeg(rgb, draw_detections(rgb, detections, metadata)),
                         *options_->drawing_directory, ".boxes",
                         choose_drawing_copy_number(index, source), is_drawing_of));
    written_drawings_.insert(paths.back());
  }
  return paths;
}

void VisualizationWriter::draw_video(size_t index,
                                     c10::function_ref<void(const fs::path&)> draw) const {
  const SourceId source = compute_source_id(options_->files[index]);
  // A placeholder file that contains only `marker` reserves the path until the video replaces it.
  const std::string marker = make_video_marker(source);
  fs::path path;
  for (int number = choose_drawing_copy_number(index, source);; ++number) {
    path = get_drawing_path(index, number);
    if (create_file(path, marker) || is_drawing_of(path, source)) break;
  }
  const auto finalize_on_exit = c10::make_scope_exit([&] {
    std::error_code error;
    if (fs::file_size(path, error) == marker.size()) {
      fs::remove(path, error);
    } else if (!error && !is_drawing_of(path, source)) {
      std::ofstream(path, std::ios::binary | std::ios::app) << marker;
    }
  });
  guard_.check(path, FileType::kVideo);
  draw(path);
}

}  // namespace nopad::app
