// Decides whether an output may replace an existing file. Every command uses it for every output.
#pragma once

#include <map>

#include <nopad/detection/app/source_id.h>

namespace nopad::app {

enum class FileType : uint8_t { kText, kLabels, kImage, kVideo, kModel, kCheckpoint, kBinary };

struct FileInfo {
  FileType type = FileType::kText;
  bool has_nopad_marker = false;  // true for a JPEG that nopad wrote
  SourceId source{};              // the input of a --crops or --draw output; otherwise empty
};

/// Classifies `path` by its name, its first bytes and the markers that nopad embeds in its outputs.
/// Returns the default FileInfo unless `path` is a regular file.
FileInfo sniff_file(const fs::path& path);

/// Adds JPEG comments that mark the image as nopad's output, and that record its `source`.
std::string add_nopad_marker(std::string jpeg, const std::optional<SourceId>& source = {});

/// Returns an MP4 "free" box, which players ignore, to append to a video to record its `source`.
std::string make_video_marker(const SourceId& source);

class OverwriteGuard {
 public:
  /// `inputs` are all the files that the command reads.
  explicit OverwriteGuard(const std::vector<fs::path>& inputs);

  /// Throws c10::ValueError if `output` has the inode of an input, or is an existing file whose
  /// FileType is neither `type` nor kText (unrecognized text, such as earlier results).
  void check(const fs::path& output, FileType type) const;

 private:
  std::map<std::pair<uint64_t, uint64_t>, fs::path> inputs_;  // by device and inode
};

}  // namespace nopad::app
