#include <unistd.h>

#include <algorithm>
#include <format>
#include <ranges>

#include <nopad/detection/app/label_files.h>
#include <nopad/detection/app/output_file.h>

namespace nopad::app {
namespace {

constexpr std::string_view kClassListFileName = "classes.txt";

/// Whether `name` would be read back from classes.txt as one line, and not as a comment.
bool is_valid_class_list_line(const std::string& name) {
  return !name.empty() && name[0] != '#' &&
         std::ranges::none_of(name, [](unsigned char character) { return character < ' '; }) &&
         !name.contains("\u0085") && !name.contains("\u2028") && !name.contains("\u2029");
}

/// Returns a label file under `root`, skipping subdirectories that have their own class list.
std::optional<fs::path> find_label_without_class_list(const fs::path& root,
                                                      const ReadYamlNames& read_yaml_names) {
  std::error_code error;
  if (!fs::is_directory(root, error)) return std::nullopt;
  const auto should_enter = [&](const fs::path& directory) {
    return access(directory.c_str(), R_OK | X_OK) == 0 &&
           (directory == root || !find_class_list(directory, read_yaml_names));
  };
  for (const fs::path& file : list_files(root, should_enter)) {
    if (fs::is_regular_file(file, error) && is_label_file(file)) return file;
  }
  return std::nullopt;
}

/// Whether `directory` is a `labels` directory next to `images`, as in a YOLO dataset.
bool is_dataset_label_directory(const fs::path& directory) {
  std::error_code error;
  return directory.filename() == "labels" &&
         fs::is_directory(directory.parent_path() / "images", error);
}

}  // namespace

LabelFiles::LabelFiles(const DetectOptions& options, const Detector& detector)
    : options_(&options),
      directory_(options.label_directory.value_or("")),
      model_class_ids_(options.select_labels(detector)) {
  TORCH_CHECK_VALUE(!directory_.empty(), "--labels must name a directory, got an empty string");
  for (const int64_t label : model_class_ids_)
    names_.emplace_back(strip_whitespace(detector.categories()[label].name));
  for (const fs::path& image : options.relative_paths) find_mapping(image.parent_path());
  check_paths_distinct();
}

fs::path LabelFiles::get_label_path(size_t index) const {
  return directory_ / fs::path(options_->relative_paths[index]).replace_extension(".txt");
}

void LabelFiles::check_paths_distinct() const {
  std::map<fs::path, std::string> sources_by_path{
      {directory_ / kClassListFileName, "the list of classes"}};
  for (const auto& [index, image] : std::views::enumerate(options_->files)) {
    const auto [entry, is_new] = sources_by_path.emplace(get_label_path(index), image.string());
    TORCH_CHECK_VALUE(is_new, "--labels: ", entry->first.string(), " would be written for both ",
                      entry->second, " and ", image.string());
  }
  for (const fs::path& path : std::views::keys(sources_by_path)) {
    TORCH_CHECK_VALUE(!options_->is_json_path(path), path.string(),
                      " would be written by both --json and --labels");
  }
}

LabelFiles::ClassMapping& LabelFiles::find_mapping(const fs::path& subdirectory) {
  ClassMapping*& mapping = mapping_by_subdirectory_[subdirectory];
  if (mapping != nullptr) return *mapping;
  std::optional<ClassList> list =
      find_class_list(directory_ / subdirectory, options_->read_yaml_names);
  if (!list && subdirectory.empty()) list = choose_top_level_list();
  mapping = list ? &(mappings_[list->path] = match_classes(*list))
                 : &find_mapping(subdirectory.parent_path());
  return *mapping;
}

ClassList LabelFiles::choose_top_level_list() {
  const std::optional<fs::path> label_path =
      find_label_without_class_list(directory_, options_->read_yaml_names);
  // Search `directory_` again: a concurrent run may have just written its class list there.
  std::vector<fs::path> search_path{directory_};
  // If the directory is a symbolic link, its dataset may be above the target or above the link.
  const fs::path absolute = fs::absolute(directory_);
  for (const fs::path& path : {fs::weakly_canonical(absolute), absolute.lexically_normal()}) {
    const fs::path directory = (path / "").parent_path();
    const fs::path parent = directory.parent_path();
    // Like `nopad train`, search two levels up, but only for existing labels or inside a dataset.
    if (label_path || is_dataset_label_directory(directory) || is_dataset_label_directory(parent))
      search_path.insert(search_path.end(), {parent, parent.parent_path()});
  }
  for (const fs::path& directory : search_path) {
    if (std::optional<ClassList> list = find_class_list(directory, options_->read_yaml_names))
      return *list;
  }
  ClassList list{directory_ / kClassListFileName, {}};
  TORCH_CHECK_VALUE(!label_path, "--labels: no class list names the class ids in ",
                    label_path->string(), ". Write their names to ", list.path.string(),
                    ", one on each line, or choose a new directory");
  std::string& text = new_list_text_.emplace();
  for (const auto& [id, name] : std::views::enumerate(names_)) {
    TORCH_CHECK_VALUE(
        is_valid_class_list_line(name), "--labels: the name of class ", model_class_ids_[id],
        " is blank, starts with # or has a line break, so classes.txt cannot store it");
    list.names.emplace(id, name);
    text += name + '\n';
  }
  return list;
}

LabelFiles::ClassMapping LabelFiles::match_classes(const ClassList& list) const {
  std::error_code error;
  ClassMapping mapping{list.path, fs::last_write_time(list.path, error), {}, {}};
  const auto ids = list.names | std::views::keys | std::ranges::to<std::vector>();
  const auto listed_names = list.names | std::views::values | std::ranges::to<std::vector>();
  const auto matches = detection::match_class_names(names_, listed_names, options_->fold_text);
  for (const auto& [label, name, match] : std::views::zip(model_class_ids_, names_, matches)) {
    // A model with both "Delta" and "delta" keeps them distinct, even if the list has only one.
    if (match &&
        (listed_names[*match] == name || !std::ranges::contains(names_, listed_names[*match]))) {
      mapping.class_ids[label] = ids[*match];
    } else {
      mapping.omitted_names.push_back(name);
    }
  }
  if (mapping.omitted_names.empty()) return mapping;
  // A list with a subset of the model's classes acts as a filter. A list that also has an unknown
  // name is an error, because that name may be a synonym of an omitted class.
  const auto is_matched = [&](const auto& entry) {
    return entry.second.empty() ||
           std::ranges::contains(std::views::values(mapping.class_ids), entry.first);
  };
  TORCH_CHECK_VALUE(options_->classes.empty() && std::ranges::all_of(list.names, is_matched),
                    "--labels: ", list.path.string(), " has no class \"",
                    mapping.omitted_names.front(), "\". Add it to the end of that list, ",
                    mapping.class_ids.empty() ? "" : "choose only listed classes with --classes, ",
                    "or rename the model's classes with --class-names");
  return mapping;
}

/// A labeling tool may renumber the classes during the run.
void LabelFiles::reload_if_modified(ClassMapping& mapping) const {
  std::error_code error;
  if (fs::last_write_time(mapping.list_path, error) == mapping.list_write_time) return;
  const auto list = find_class_list(mapping.list_path.parent_path(), options_->read_yaml_names);
  if (!list) return;
  ClassMapping reloaded = match_classes(*list);
  for (const std::string& name : reloaded.omitted_names) {
    TORCH_CHECK_VALUE(std::ranges::contains(mapping.omitted_names, name), "the class \"", name,
                      "\" was removed from ", list->path.string(), " during the run");
  }
  mapping = std::move(reloaded);
}

void LabelFiles::create_class_list() const {
  const fs::path path = directory_ / kClassListFileName;
  if (!new_list_text_ || create_file(path, *new_list_text_, /*is_durable=*/true)) return;
  TORCH_CHECK_VALUE(find_class_list(directory_, options_->read_yaml_names),
                    "--labels: ", path.string(),
                    " contains no class names; add them, or remove the file");
}

std::vector<std::string> LabelFiles::describe_omitted_classes() const {
  constexpr size_t kMaxPrintedNames = 10;
  std::vector<std::string> messages;
  for (const ClassMapping& mapping : std::views::values(mappings_)) {
    const c10::ArrayRef<std::string> names = mapping.omitted_names;
    if (names.empty()) continue;
    messages.push_back(
        c10::str("The labels have only the classes in ", mapping.list_path.string(), ", and omit ",
                 c10::Join(", ", names.slice(0, std::min(names.size(), kMaxPrintedNames))),
                 names.size() > kMaxPrintedNames
                     ? std::format(" and {} more", names.size() - kMaxPrintedNames)
                     : ""));
  }
  return messages;
}

bool LabelFiles::has_label_file(size_t index, const SourceId& source) {
  const fs::path path = get_label_path(index);
  std::error_code error;
  // A missing image is reported by the decoder.
  if (!fs::exists(fs::symlink_status(path, error)) || !fs::exists(options_->files[index], error))
    return false;
  TORCH_CHECK_VALUE(fs::is_regular_file(path, error), path.string(), " is not a regular file");
  const std::optional<LabelSources::Record> record = sources_.find_record(path);
  TORCH_CHECK_VALUE(!record || record->content_hash == source.content_hash, path.string(),
                    " has the labels of a different image, which was ", record->image_path,
                    "; choose another directory for --labels, or rename this image. If only the "
                    "image's metadata was edited, delete ",
                    (path.parent_path() / kSourceIndexFileName).string());
  return true;
}

bool LabelFiles::write(size_t index, const SourceId& source, Size size,
                       std::span<const Detection> detections) {
  ClassMapping& mapping = find_mapping(options_->relative_paths[index].parent_path());
  reload_if_modified(mapping);
  const auto normalize = [](double position, int64_t extent) {
    return std::clamp(position / static_cast<double>(extent), 0.0, 1.0);
  };
  std::string text;
  for (const Detection& detection : detections) {
    const auto id = mapping.class_ids.find(detection.label);
    const double left = normalize(detection.x1, size.width);
    const double right = normalize(detection.x2, size.width);
    const double top = normalize(detection.y1, size.height);
    const double bottom = normalize(detection.y2, size.height);
    if (id == mapping.class_ids.end() || right <= left || bottom <= top) continue;
    text += std::format("{} {:.7f} {:.7f} {:.7f} {:.7f}\n", id->second, (left + right) / 2,
                        (top + bottom) / 2, right - left, bottom - top);
  }
  const fs::path path = get_label_path(index);
  // Use fsync: a label file left empty by a power failure would mean an image without objects.
  if (!create_file(path, text, /*is_durable=*/true)) {
    TORCH_CHECK_VALUE(has_label_file(index, source), path.string(),
                      " changed while it was written");
    return false;
  }
  LabelSources::append_record(path, {source.content_hash, options_->files[index].string()});
  return true;
}

}  // namespace nopad::app
