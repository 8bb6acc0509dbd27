// Reads class lists: files such as classes.txt or data.yaml that map YOLO class ids to names.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>

#include <nopad/detection/app/file_search.h>

namespace nopad::app {

/// The (class id, name) pairs under a YAML file's `names` key.
using YamlNames = std::vector<std::pair<std::string, std::string>>;

/// Returns nullopt for a file without `names`. Python and nopad-detect use different YAML parsers.
using ReadYamlNames = std::function<std::optional<YamlNames>(const fs::path&)>;

struct ClassList {
  fs::path path;
  std::map<int64_t, std::string> names;  // by class id
};

/// Removes Unicode whitespace from both ends of UTF-8 `text`.
std::string_view strip_whitespace(std::string_view text);

/// Returns the lines of a file such as classes.txt. A blank line is a class with an empty name.
std::vector<std::string> parse_class_list(std::string_view text);

/// Whether `path` has the file name of a text class list, such as classes.txt or obj.names.
bool has_class_list_name(const fs::path& path);

/// Whether the first line of `text` that is neither blank nor a comment is a YOLO label: a class id
/// and at least four numbers.
bool starts_with_label_row(std::string_view text);

/// Whether `path` is a .txt file with at least one YOLO label.
bool is_label_file(const fs::path& path);

/// The class list directly in `directory`. Throws c10::ValueError if two lists there disagree.
std::optional<ClassList> find_class_list(const fs::path& directory,
                                         const ReadYamlNames& read_yaml_names);

/// Returns `values`, the arguments of --class-names. A single file path is read as a class list.
std::vector<std::string> resolve_class_names(const std::vector<std::string>& values,
                                             const ReadYamlNames& read_yaml_names);

}  // namespace nopad::app
