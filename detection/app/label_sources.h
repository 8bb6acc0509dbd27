#pragma once

#include <map>
#include <mutex>
#include <optional>

#include <nopad/detection/app/source_id.h>

namespace nopad::app {

/// Each line of this file is "<hash of the label file name> <image content hash> <image path>".
inline constexpr std::string_view kSourceIndexFileName = ".nopad-sources";

/// Records the image for which each label file was written. A label file has no field for that, so
/// each directory of labels gets a hidden, append-only index. Any thread may call the methods.
class LabelSources {
 public:
  struct Record {
    std::string content_hash, image_path;
  };

  /// Returns nothing for a label file that another program wrote.
  std::optional<Record> find_record(const fs::path& label_path);

  /// Throws c10::ValueError if the index cannot be written.
  static void append_record(const fs::path& label_path, Record record);

 private:
  struct Index {
    std::streamoff parsed_byte_count = 0;
    std::map<std::string, Record> records;  // by the hash of the label's file name
  };

  std::mutex mutex_;
  std::map<fs::path, Index> indices_;  // by directory
};

}  // namespace nopad::app
