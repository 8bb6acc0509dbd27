#include <algorithm>
#include <limits>

#include <nopad/detection/app/json_writer.h>
#include <nopad/detection/app/progress_log.h>
#include <nopad/detection/format/json.h>

namespace nopad::app {

// A record is a newline, the image's index and a JSON object. The newline comes first, so that a
// record that a crash truncated does not corrupt the next one.
ProgressLog::ProgressLog(const fs::path& directory, std::string_view signature)
    : path_(directory / (".nopad-progress-" + compute_hash(signature))), input_(path_) {
  for (size_t index = 0; input_ >> index;) {
    record_offsets_[index] = input_.tellg();
    input_.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
}

std::optional<std::vector<std::string>> ProgressLog::find_entries(size_t index,
                                                                  const SourceId& source) {
  const auto offset = record_offsets_.find(index);
  if (offset == record_offsets_.end()) return std::nullopt;
  std::string line;
  input_.clear();
  std::getline(input_.seekg(offset->second), line);
  try {
    const nlohmann::json record = nlohmann::json::parse(line);
    const auto exists = [](const std::string& path) {
      std::error_code error;
      return fs::exists(path, error);
    };
    if (record.at("source") != source.content_hash + source.path_hash ||
        !std::ranges::all_of(record.at("outputs").get<std::vector<std::string>>(), exists)) {
      return std::nullopt;
    }
    return record.at("entries").get<std::vector<std::string>>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;  // the record is truncated
  }
}

void ProgressLog::append(size_t index, const SourceId& source,
                         const std::vector<fs::path>& output_paths,
                         const std::vector<std::string>& json_entries) {
  nlohmann::json record;
  record["source"] = source.content_hash + source.path_hash;
  record["outputs"] = std::vector<std::string>(output_paths.begin(), output_paths.end());
  record["entries"] = json_entries;
  if (!output_.is_open()) output_.open(path_, std::ios::app);
  output_ << '\n' << index << ' ' << dump_json(record) << std::flush;
}

void ProgressLog::remove_file() {
  output_.close();
  std::error_code error;
  fs::remove(path_, error);
}

}  // namespace nopad::app
