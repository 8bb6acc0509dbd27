#include <algorithm>
#include <charconv>
#include <ranges>
#include <span>
#include <sstream>

#include <nopad/detection/app/class_list.h>
#include <nopad/detection/class_selection.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/format/json.h>

namespace nopad::app {
namespace {

using NamesById = std::map<int64_t, std::string>;

constexpr std::string_view kLabelStudioFileName = "notes.json";

// These are the line breaks of Python's str.splitlines, and the other whitespace of str.strip.
constexpr std::string_view kLineBreaks[] = {"\r\n", "\n",   "\r",     "\v",     "\f",    "\x1c",
                                            "\x1d", "\x1e", "\u0085", "\u2028", "\u2029"};
constexpr std::string_view kSpaces[] = {" ",      "\t",     "\x1f",   "\u00a0", "\u1680",
                                        "\u2000", "\u2001", "\u2002", "\u2003", "\u2004",
                                        "\u2005", "\u2006", "\u2007", "\u2008", "\u2009",
                                        "\u200a", "\u202f", "\u205f", "\u3000"};

/// Returns the length of the first entry of `prefixes` that `text` starts with, or 0.
size_t match_prefix(std::string_view text, std::span<const std::string_view> prefixes) {
  const auto prefix = std::ranges::find_if(
      prefixes, [&](std::string_view candidate) { return text.starts_with(candidate); });
  return prefix == prefixes.end() ? 0 : prefix->size();
}

size_t match_whitespace(std::string_view text) {
  return std::max(match_prefix(text, kSpaces), match_prefix(text, kLineBreaks));
}

/// Removes the first line from `text`, and returns it without surrounding whitespace.
std::string_view pop_line(std::string_view& text) {
  size_t length = 0;
  while (length < text.size() && match_prefix(text.substr(length), kLineBreaks) == 0) ++length;
  const std::string_view line = text.substr(0, length);
  text.remove_prefix(length + match_prefix(text.substr(length), kLineBreaks));
  return strip_whitespace(line);
}

std::string_view skip_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\ufeff";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

bool is_utf8_text(std::string_view text) {
  try {
    return !nlohmann::json(text).dump().empty() && !text.contains('\0');
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

NamesById index_by_class_id(const YamlNames& entries) {
  NamesById names;
  for (const auto& [key, name] : entries) {
    int64_t id = -1;
    const char* end = std::from_chars(key.data(), key.data() + key.size(), id).ptr;
    TORCH_CHECK_VALUE(id >= 0 && end == key.data() + key.size(),
                      "a class id must be a non-negative integer, got \"", key, '"');
    const std::string_view stripped = strip_whitespace(name);
    TORCH_CHECK_VALUE(names.emplace(id, stripped).first->second == stripped, "class id ", id,
                      " has two names");
  }
  return names;
}

YamlNames parse_json_categories(const std::string& text) {
  YamlNames entries;
  if (!text.contains("\"categories\"")) return entries;
  const nlohmann::json document = parse_json(text);
  for (const nlohmann::json& category : document.at("categories")) {
    const nlohmann::json& id = category.at("id");
    entries.emplace_back(id.is_string() ? id.get<std::string>() : id.dump(),
                         category.at("name").get<std::string>());
  }
  return entries;
}

bool has_yaml_extension(const fs::path& path) { return has_extension(path, {".yaml", ".yml"}); }

/// The file's extension selects the format. The result is empty if the file is not a class list.
NamesById read_class_list(const fs::path& path, const ReadYamlNames& read_yaml_names) {
  const std::string context = path.string() + ": cannot read class names";
  if (has_yaml_extension(path)) {
    const YamlNames entries = read_yaml_names(path).value_or(YamlNames());
    return detection::with_error_context(context, [&] { return index_by_class_id(entries); });
  }
  const std::string text = read_file(path);
  return detection::with_error_context(context, [&] {
    if (has_extension(path, {".json"})) return index_by_class_id(parse_json_categories(text));
    NamesById names;
    if (starts_with_label_row(text)) return names;
    for (std::string& name : parse_class_list(text)) names.emplace(names.size(), std::move(name));
    return names;
  });
}

/// Label Studio exports classes.txt in display order and notes.json with the real ids. Keeps only
/// notes.json in `lists` if the names match, or only classes.txt if the user renamed classes there.
void resolve_label_studio_conflict(std::map<fs::path, NamesById>& lists,
                                   const fs::path& directory) {
  const auto notes = lists.find(directory / kLabelStudioFileName);
  const auto text_list = lists.find(directory / "classes.txt");
  if (notes == lists.end() || text_list == lists.end()) return;
  using std::views::keys, std::views::values;
  if (std::ranges::is_permutation(values(notes->second), values(text_list->second))) {
    lists.erase(text_list);
  } else if (std::ranges::equal(keys(notes->second), keys(text_list->second))) {
    lists.erase(notes);
  }
}

}  // namespace

std::string_view strip_whitespace(std::string_view text) {
  while (const size_t length = match_whitespace(text)) text.remove_prefix(length);
  size_t end = 0;
  for (size_t offset = 0; offset < text.size();) {
    const size_t length = match_whitespace(text.substr(offset));
    offset += std::max<size_t>(length, 1);
    if (length == 0) end = offset;
  }
  return text.substr(0, end);
}

std::vector<std::string> parse_class_list(std::string_view text) {
  TORCH_CHECK_VALUE(is_utf8_text(text), "the file is not UTF-8 text");
  std::vector<std::string> lines;
  for (text = skip_byte_order_mark(text); !text.empty();) lines.emplace_back(pop_line(text));
  while (!lines.empty() && lines.back().empty()) lines.pop_back();
  // A double CRLF conversion (CR CR LF) makes every second line empty; drop those lines.
  if (lines.size() > 3 && std::ranges::all_of(lines | std::views::drop(1) | std::views::stride(2),
                                              &std::string::empty)) {
    lines = lines | std::views::stride(2) | std::ranges::to<std::vector>();
  }
  std::erase_if(lines, [](std::string_view line) {
    return line.starts_with("##") ||
           (line.starts_with('#') && match_whitespace(line.substr(1)) > 0);
  });
  // "#" and "#10 screw" are class names. "#word" is ambiguous, unless all lines start with "#".
  if (!std::ranges::all_of(lines, [](const std::string& line) { return line.starts_with('#'); })) {
    for (const std::string& line : lines) {
      TORCH_CHECK_VALUE(line.size() < 2 || line[0] != '#' || (line[1] >= '0' && line[1] <= '9'),
                        "the line \"", line,
                        "\" may be a name or a comment; start comments with \"# \"");
    }
  }
  return lines;
}

bool has_class_list_name(const fs::path& path) {
  // Other ".names" files are ignored, because Darknet includes coco.names and voc.names.
  static const std::set<std::string> kFileNames = {"classes.txt", "obj.names", "classes.names",
                                                   "_darknet.labels"};
  return kFileNames.contains(detection::fold_ascii_case(path.filename()));
}

bool starts_with_label_row(std::string_view text) {
  std::string_view line;
  for (text = skip_byte_order_mark(text); !text.empty() && (line.empty() || line[0] == '#');) {
    line = pop_line(text);
  }
  std::istringstream fields{std::string(line)};
  fields.imbue(std::locale::classic());
  double number = 0;
  return static_cast<bool>(fields >> number >> number >> number >> number >> number);
}

bool is_label_file(const fs::path& path) {
  return has_extension(path, {".txt"}) && starts_with_label_row(read_file_header(path));
}

std::optional<ClassList> find_class_list(const fs::path& directory,
                                         const ReadYamlNames& read_yaml_names) {
  std::map<fs::path, NamesById> lists;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, error)) {
    const fs::path& path = entry.path();
    const bool is_candidate = has_class_list_name(path) || has_yaml_extension(path) ||
                              path.filename() == kLabelStudioFileName;
    if (!is_candidate || !entry.is_regular_file(error)) continue;
    NamesById names = read_class_list(path, read_yaml_names);
    if (!names.empty()) lists.emplace(path, std::move(names));
  }
  if (lists.empty()) return std::nullopt;
  resolve_label_studio_conflict(lists, directory);
  const auto& [first_path, first_names] = *lists.begin();
  for (const auto& [path, names] : lists) {
    TORCH_CHECK_VALUE(names == first_names, first_path.string(), " and ", path.string(),
                      " give different class names");
  }
  return ClassList{first_path, first_names};
}

std::vector<std::string> resolve_class_names(const std::vector<std::string>& values,
                                             const ReadYamlNames& read_yaml_names) {
  if (values.size() != 1) return values;
  const fs::path path = values.front();
  std::error_code error;
  const bool is_file = fs::exists(path, error) && !fs::is_directory(path, error);
  if (!is_file) {
    TORCH_CHECK_VALUE(!has_extension(path, {".txt", ".names", ".labels", ".yaml", ".yml", ".json"}),
                      "--class-names: ", path.string(), ": no such file");
    return values;
  }
  const NamesById names = read_class_list(path, read_yaml_names);
  TORCH_CHECK_VALUE(!names.empty(), "--class-names: ", path.string(), " contains no class names");
  TORCH_CHECK_VALUE(names.rbegin()->first + 1 == std::ssize(names), "--class-names: the ",
                    names.size(), " class ids in ", path.string(), " must be 0 to ",
                    names.size() - 1, ", got ids up to ", names.rbegin()->first);
  return names | std::views::values | std::ranges::to<std::vector>();
}

}  // namespace nopad::app
