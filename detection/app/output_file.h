// Atomic writes of output files.
#pragma once

#include <optional>
#include <string_view>

#include <nopad/detection/app/file_search.h>

namespace nopad::app {

/// Maps "-" to /dev/stdout.
fs::path resolve_output_path(const fs::path& path);

/// Whether `path` refers to this process's standard output, as /dev/stdout does.
bool is_standard_output(const fs::path& path);

/// Whether `path` is a pipe, a device or an open descriptor, which cannot be replaced by renaming.
bool is_special_file(const fs::path& path);

/// Writes to a unique temporary file, which `commit` renames to `path`. A special file is written
/// directly. Failures throw std::filesystem::filesystem_error.
class OutputFile {
 public:
  explicit OutputFile(fs::path path);
  ~OutputFile() { discard(); }
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);
  /// Renames the temporary file now, so that readers see later writes immediately.
  void rename_to_target();
  /// Atomically renames the temporary file, unless `path` exists. Returns whether it did.
  bool rename_if_absent();
  void commit();
  /// Closes the file, and removes the temporary file if there still is one.
  void discard();
  /// Prevents the removal of the temporary file, and returns its path.
  std::optional<fs::path> keep_temp_file();

  std::optional<int> temp_file_descriptor() const;

 private:
  void check_system_call(bool succeeded) const;

  fs::path path_, resolved_path_, temp_path_;
  int descriptor_ = -1;
};

/// Replaces or creates `path` and its parent directories. Failures throw c10::ValueError.
void write_atomic(const fs::path& path, std::string_view bytes);

/// Like `write_atomic`, but returns false and changes nothing if `path` exists, even if it is
/// created during the call. With `is_durable`, calls fsync before the rename.
bool create_file(const fs::path& path, std::string_view bytes, bool is_durable = false);

}  // namespace nopad::app
