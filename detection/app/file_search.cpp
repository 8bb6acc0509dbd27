#include <c10/util/Exception.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <ranges>
#include <sstream>

#include <nopad/detection/app/file_search.h>
#include <nopad/detection/app/overwrite_guard.h>
#include <nopad/detection/class_selection.h>

namespace nopad::app {
namespace {

/// Hidden files include the "._" files that macOS creates next to each file that it copies.
bool is_hidden(const fs::path& path) { return path.filename().native().starts_with('.'); }

/// Whether `path` is `directory` or is below it. The comparison is lexical.
bool is_inside(const fs::path& path, const fs::path& directory) {
  const fs::path relative = path.lexically_relative(directory);
  return !relative.empty() && *relative.begin() != "..";
}

void append_files(const fs::path& directory,
                  const std::function<bool(const fs::path&)>& should_enter,
                  std::vector<fs::path> ancestors, std::vector<fs::path>& files) {
  const fs::path resolved = fs::canonical(directory);
  const bool is_cycle = std::ranges::any_of(
      ancestors, [&](const fs::path& ancestor) { return is_inside(ancestor, resolved); });
  if (is_cycle || !should_enter(directory)) return;
  ancestors.push_back(resolved);
  const std::set<fs::directory_entry> entries(fs::directory_iterator(directory), {});
  for (const fs::directory_entry& entry : entries) {
    if (is_hidden(entry.path())) continue;
    if (std::error_code error; entry.is_directory(error)) {
      append_files(entry.path(), should_enter, ancestors, files);
    } else {
      files.push_back(entry.path());
    }
  }
}

struct SearchResult {
  std::vector<fs::path> images;
  std::vector<fs::path> skipped;  // videos, and images in rare formats
};

SearchResult search_directory(const fs::path& root, const std::vector<fs::path>& output_directories,
                              bool is_recursive) {
  std::set<fs::path> visited;  // several links may lead to one directory
  std::vector<fs::path> visited_outputs;
  const auto should_enter = [&](const fs::path& directory) {
    if (!is_recursive && directory != root) return false;
    for (const fs::path& output : output_directories) {
      if (std::error_code error; fs::equivalent(directory, output, error))
        visited_outputs.push_back(directory);
    }
    return visited.insert(fs::canonical(directory)).second;
  };
  SearchResult result;
  for (const fs::path& file : list_files(root, should_enter)) {
    const bool is_in_output = std::ranges::any_of(
        visited_outputs, [&](const fs::path& output) { return is_inside(file, output); });
    if (has_rare_image_extension(file) || (has_video_extension(file) && !is_in_output)) {
      result.skipped.push_back(file);
    } else if (has_common_image_extension(file) &&
               !(is_in_output && sniff_file(file).has_nopad_marker)) {
      result.images.push_back(file);
    }
  }
  return result;
}

}  // namespace

bool has_extension(const fs::path& file, const std::set<std::string>& extensions) {
  return extensions.contains(detection::fold_ascii_case(file.extension())) && !is_hidden(file);
}

bool has_common_image_extension(const fs::path& file) {
  static const std::set<std::string> kExtensions = {".jpg",  ".jpeg", ".jpe",  ".jfif", ".png",
                                                    ".webp", ".tif",  ".tiff", ".gif",  ".bmp"};
  return has_extension(file, kExtensions);
}

bool has_rare_image_extension(const fs::path& file) {
  static const std::set<std::string> kExtensions = {".pgm",  ".ppm",  ".pnm", ".jp2",
                                                    ".avif", ".heic", ".heif"};
  return has_extension(file, kExtensions);
}

bool has_video_extension(const fs::path& file) {
  static const std::set<std::string> kExtensions = {".mp4",  ".m4v", ".mov", ".mkv",
                                                    ".webm", ".avi", ".mpg", ".mpeg",
                                                    ".ts",   ".mts", ".wmv", ".flv"};
  return has_extension(file, kExtensions);
}

std::string read_file(const fs::path& file) {
  const std::ifstream stream(file, std::ios::binary);
  if (!stream) throw fs::filesystem_error("", file, {errno, std::generic_category()});
  return (std::ostringstream() << stream.rdbuf()).str();
}

std::string read_file_header(const fs::path& file) {
  std::string header(size_t{1} << 16, '\0');
  std::ifstream stream(file, std::ios::binary);
  header.resize(stream.read(header.data(), std::ssize(header)).gcount());
  return header;
}

std::string parse_portable_path(std::string text) {
  std::ranges::replace(text, '\\', '/');
  // Label Studio serves local files under URLs that end in "?d=PATH".
  constexpr std::string_view kQuery = "?d=";
  const size_t offset = text.rfind(kQuery);
  return offset == text.npos ? text : text.substr(offset + kQuery.size());
}

int64_t count_common_suffix(const fs::path& first, const fs::path& second) {
  const auto reversed = std::views::reverse(first);
  return std::distance(reversed.begin(),
                       std::ranges::mismatch(reversed, std::views::reverse(second)).in1);
}

std::vector<fs::path> list_files(const fs::path& root,
                                 const std::function<bool(const fs::path&)>& should_enter) {
  std::vector<fs::path> files;
  append_files(root, should_enter, {}, files);
  return files;
}

std::vector<fs::path> expand_stdin_paths(const std::vector<fs::path>& paths) {
  constexpr std::string_view kByteOrderMark = "\ufeff";
  std::vector<fs::path> expanded;
  for (const fs::path& path : paths) {
    if (path != "-") {
      expanded.push_back(path);
      continue;
    }
    for (std::string line; std::getline(std::cin, line);) {
      TORCH_CHECK_VALUE(!line.contains('\0'),
                        "the standard input must list files as UTF-8 text, with one on each line");
      if (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
      if (line.ends_with('\r')) line.pop_back();
      if (!line.empty()) expanded.emplace_back(line);
    }
  }
  return expanded;
}

std::vector<fs::path> find_images(const std::vector<fs::path>& paths,
                                  const std::vector<fs::path>& output_directories,
                                  bool is_recursive) {
  std::vector<fs::path> files;
  for (const fs::path& path : paths) {
    if (std::error_code error; !fs::is_directory(path, error)) {
      files.push_back(path);
      continue;
    }
    const auto [images, skipped] = search_directory(path, output_directories, is_recursive);
    if (!skipped.empty()) {
      std::println(std::cerr,
                   "{}: skipped {} video or rare-format file(s), such as {}; pass them by name",
                   path.string(), skipped.size(), skipped.front().filename().string());
    }
    TORCH_CHECK_VALUE(!images.empty(), path.string(), ": the directory contains no images",
                      search_directory(path, output_directories, true).images.empty()
                          ? ""
                          : "; pass --recursive to search its subdirectories");
    files.insert(files.end(), images.begin(), images.end());
  }
  return files;
}

std::vector<fs::path> compute_relative_paths(const std::vector<fs::path>& files,
                                             std::vector<fs::path> inputs) {
  std::error_code error;
  std::erase_if(inputs, [&](const fs::path& input) { return !fs::is_directory(input, error); });
  for (fs::path& input : inputs) input = input.lexically_normal();
  std::vector<fs::path> relative_paths;
  for (const fs::path& file : files) {
    const fs::path path = file.lexically_normal();
    const auto parent =
        std::ranges::find_if(inputs, [&](const fs::path& input) { return is_inside(path, input); });
    relative_paths.push_back(parent == inputs.end() ? file.filename()
                                                    : path.lexically_relative(*parent));
  }
  return relative_paths;
}

}  // namespace nopad::app
