#include <c10/util/Exception.h>

#include <algorithm>
#include <fstream>

#include <nopad/detection/app/label_sources.h>

namespace nopad::app {

std::optional<LabelSources::Record> LabelSources::find_record(const fs::path& label_path) {
  constexpr size_t kFieldWidth = kHashLength + 1;
  const std::scoped_lock lock(mutex_);
  Index& index = indices_[label_path.parent_path()];
  // Another run may have appended lines since the last call.
  std::ifstream stream(label_path.parent_path() / kSourceIndexFileName);
  stream.seekg(index.parsed_byte_count);
  for (std::string line; std::getline(stream, line) && !stream.eof();) {
    index.parsed_byte_count += std::ssize(line) + 1;
    if (line.size() < 2 * kFieldWidth || line[2 * kFieldWidth - 1] != ' ') continue;
    index.records[line.substr(0, kHashLength)] = {line.substr(kFieldWidth, kHashLength),
                                                  line.substr(2 * kFieldWidth)};
  }
  const auto record = index.records.find(compute_hash(label_path.filename().native()));
  return record == index.records.end() ? std::nullopt : std::optional(record->second);
}

void LabelSources::append_record(const fs::path& label_path, Record record) {
  std::ranges::replace(record.image_path, '\n', ' ');
  const fs::path path = label_path.parent_path() / kSourceIndexFileName;
  std::ofstream stream(path, std::ios::app);
  stream << compute_hash(label_path.filename().native()) << ' ' << record.content_hash << ' '
         << record.image_path << '\n';
  TORCH_CHECK_VALUE(stream.flush(), path.string(), ": ", std::generic_category().message(errno));
}

}  // namespace nopad::app
