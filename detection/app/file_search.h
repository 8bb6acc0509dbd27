// Finds input files, and compares their paths. Python's label readers use the same functions.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

namespace nopad::app {

namespace fs = std::filesystem;

/// Whether `file` is not hidden, and its lowercased extension is in `extensions`.
bool has_extension(const fs::path& file, const std::set<std::string>& extensions);

bool has_common_image_extension(const fs::path& file);

/// PNM, JPEG 2000, AVIF and HEIF. A directory search skips these formats, because such files are
/// often copies or depth maps of other images.
bool has_rare_image_extension(const fs::path& file);

bool has_video_extension(const fs::path& file);

/// Throws std::filesystem::filesystem_error if `file` cannot be opened.
std::string read_file(const fs::path& file);

/// Returns the first 64 KiB of `file`, or an empty string if it cannot be read.
std::string read_file_header(const fs::path& file);

/// Converts a path from a label file, which may be a Windows path or a Label Studio URL, to POSIX.
std::string parse_portable_path(std::string text);

/// The number of trailing components that two paths have in common.
int64_t count_common_suffix(const fs::path& first, const fs::path& second);

/// Lists the non-hidden files under `root` recursively, in sorted order. Reads only directories,
/// including `root`, that `should_enter` accepts. Follows symbolic links, unless they form a cycle.
std::vector<fs::path> list_files(const fs::path& root,
                                 const std::function<bool(const fs::path&)>& should_enter);

/// Replaces each "-" in `paths` by the lines of the standard input.
std::vector<fs::path> expand_stdin_paths(const std::vector<fs::path>& paths);

/// Replaces each directory in `paths` by its images. Images that nopad wrote to one of
/// `output_directories` are skipped.
std::vector<fs::path> find_images(const std::vector<fs::path>& paths,
                                  const std::vector<fs::path>& output_directories,
                                  bool is_recursive);

/// Returns each file's path relative to the first directory in `inputs` that contains it, or its
/// file name if there is no such directory.
std::vector<fs::path> compute_relative_paths(const std::vector<fs::path>& files,
                                             std::vector<fs::path> inputs);

}  // namespace nopad::app
