#pragma once

#include <fstream>
#include <map>
#include <optional>

#include <nopad/detection/app/source_id.h>

namespace nopad::app {

/// A hidden file that records each finished image of a run, and is removed when the run completes.
/// The same command finds it after an interruption, and skips those images.
class ProgressLog {
 public:
  /// `signature` identifies the run: it must cover all inputs, except images, that affect results.
  ProgressLog(const fs::path& directory, std::string_view signature);

  /// The JSON entries of the image at `index`, if an earlier run finished that same image and its
  /// output files still exist. One thread may call this while another calls `append`.
  std::optional<std::vector<std::string>> find_entries(size_t index, const SourceId& source);

  /// A failed write is ignored, because a missing record only makes the next run repeat the image.
  void append(size_t index, const SourceId& source, const std::vector<fs::path>& output_paths,
              const std::vector<std::string>& json_entries);
  void remove_file();

 private:
  fs::path path_;
  std::ifstream input_;
  std::ofstream output_;
  std::map<size_t, std::streampos> record_offsets_;  // by image index
};

}  // namespace nopad::app
