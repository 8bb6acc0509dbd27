#include <format>
#include <fstream>
#include <map>
#include <ranges>

#include <nopad/detection/app/coco_ids.h>
#include <nopad/detection/app/json_writer.h>
#include <nopad/detection/errors.h>
#include <nopad/detection/format/json.h>

namespace nopad::app {
namespace {

/// Returns the file's stem as JSON: an integer if it is numeric, as in COCO, or else a string.
std::string derive_image_id(const fs::path& file) {
  const std::string stem = file.stem().string();
  const bool is_int64 =
      !stem.empty() && stem.size() <= 18 && stem.find_first_not_of("0123456789") == stem.npos;
  return is_int64 ? std::to_string(std::stoll(stem)) : dump_json(nlohmann::json(stem));
}

/// The images and categories of a COCO annotation file. Ids are JSON text.
class CocoIndex {
 public:
  explicit CocoIndex(const fs::path& annotations) {
    TORCH_CHECK_VALUE(fs::is_regular_file(annotations), "no such file");
    const nlohmann::json document = nlohmann::json::parse(std::ifstream(annotations));
    for (const nlohmann::json& image : document.at("images")) {
      const fs::path path = parse_portable_path(image.at("file_name").get<std::string>());
      TORCH_CHECK_VALUE(image.at("id").is_primitive(), "the id of ", path.string(),
                        " must be a number or a string");
      images_.emplace(path.filename(), std::pair(path, dump_json(image["id"])));
    }
    if (document.contains("annotations")) {
      for (const nlohmann::json& annotation : document["annotations"])
        used_category_keys_.insert(normalize_coco_id(dump_json(annotation.at("category_id"))));
    }
    for (const nlohmann::json& category : document.value("categories", nlohmann::json::array())) {
      const nlohmann::json& name = category.at("name");
      category_names_.push_back(name.is_string() ? name.get<std::string>() : dump_json(name));
      category_ids_.push_back(dump_json(category.at("id")));
    }
  }

  /// Among the images with the same file name as `file`, returns the id of the one that shares the
  /// most trailing path components with `file`. In a tie, a fully matched path takes precedence.
  std::expected<std::string, std::string> find_image_id(const fs::path& file) const {
    const fs::path absolute = fs::absolute(file).lexically_normal();
    std::map<std::pair<int64_t, bool>, std::set<std::string>> ids_by_match;
    for (auto [entry, end] = images_.equal_range(file.filename()); entry != end; ++entry) {
      const auto& [path, id] = entry->second;
      const int64_t length = count_common_suffix(absolute, path);
      ids_by_match[{length, length == std::distance(path.begin(), path.end())}].insert(id);
    }
    if (ids_by_match.empty()) return std::unexpected("--annotations does not list this image");
    const std::set<std::string>& ids = ids_by_match.rbegin()->second;
    if (ids.size() == 1) return *ids.begin();
    return std::unexpected(std::format("--annotations lists {} images of this name", ids.size()));
  }

  /// Replaces the model's category `ids` by those that this file has for the same class names.
  void remap_category_ids(std::vector<std::string>& ids, const Detector& detector,
                          const detection::FoldTextFunction& fold_text) const {
    const auto labels = detection::find_labels_by_name(category_names_, detector, fold_text);
    if (!labels) return;
    std::map<std::string, std::string> ids_by_name;
    for (const auto& [id, label] : std::views::zip(category_ids_, *labels)) {
      if (!label) continue;
      // If two categories have the same name, prefer the one that annotations refer to.
      std::string& chosen_id = ids_by_name[detector.categories()[*label].name];
      if (chosen_id.empty() || used_category_keys_.contains(normalize_coco_id(id))) chosen_id = id;
    }
    for (auto&& [id, category] : std::views::zip(ids, detector.categories())) {
      if (const auto match = ids_by_name.find(category.name); match != ids_by_name.end()) {
        id = match->second;
      } else if (std::ranges::contains(category_ids_, id)) {
        id = dump_json(nlohmann::json(category.name));  // the file uses `id` for another class
      }
    }
  }

 private:
  std::multimap<fs::path, std::pair<fs::path, std::string>> images_;  // path and id, by file name
  std::vector<std::string> category_names_, category_ids_;
  std::set<std::string> used_category_keys_;
};

}  // namespace

std::string normalize_coco_id(std::string_view literal) {
  if (literal.starts_with('"') || literal.starts_with('\''))
    return std::string(literal.substr(1, literal.size() - 2));
  if (literal.ends_with(".0")) literal.remove_suffix(2);
  return std::string(literal);
}

CocoIds::CocoIds(const std::vector<fs::path>& files, const Detector& detector,
                 const std::optional<fs::path>& annotations,
                 const detection::FoldTextFunction& fold_text) {
  std::optional<CocoIndex> index;
  if (annotations)
    index = detection::with_error_context(*annotations, [&] { return CocoIndex(*annotations); });
  std::map<std::string, fs::path> files_by_id;
  for (const fs::path& file : files) {
    auto& id = image_ids.emplace_back(index ? index->find_image_id(file) : derive_image_id(file));
    if (!id || files_by_id.emplace(*id, file).second) continue;
    id = std::unexpected(std::format("image id {} is already used by {}{}", *id,
                                     files_by_id[*id].string(),
                                     index ? "" : "; rename the file, or pass --annotations"));
  }
  for (const Category& category : detector.categories()) {
    category_ids.push_back(
        std::visit([](const auto& id) { return dump_json(nlohmann::json(id)); }, category.id));
  }
  if (index) index->remap_category_ids(category_ids, detector, fold_text);
}

}  // namespace nopad::app
