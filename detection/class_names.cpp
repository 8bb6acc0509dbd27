#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include <nopad/detection/class_names.h>

namespace nopad::detection {
namespace {

std::string remove_separators(std::string text) {
  // These are the soft hyphen, the zero-width space and the byte order mark.
  for (const std::string_view invisible : {"\u00ad", "\u200b", "\ufeff"}) {
    for (size_t i = text.find(invisible); i != text.npos; i = text.find(invisible, i))
      text.erase(i, invisible.size());
  }
  const auto is_digit = [](char character) { return character >= '0' && character <= '9'; };
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    const char previous = i > 0 ? text[i - 1] : '\0', next = text[i + 1];
    // These separators are kept, so that "1_2" differs from "12", and "A-" from "A".
    const bool is_significant = (is_digit(previous) && is_digit(next)) ||
                                (text[i] == '-' && (previous == '\0' || next == '\0'));
    if (is_significant || !std::string_view(" \t\r\n_-").contains(text[i])) result += text[i];
  }
  return result.empty() ? text : result;
}

/// Returns whether `model_names` are the defaults "0", "1", ... or "LABEL_0", "LABEL_1", ... Such
/// names are not placeholders if the dataset uses them too, as a dataset of digits does.
bool has_placeholder_names(const Detector& detector, const std::vector<std::string>& model_names,
                           const std::vector<std::string>& dataset_names) {
  for (const auto& [label, name] : std::views::enumerate(model_names)) {
    if (name != std::to_string(label) && name != "LABEL_" + std::to_string(label)) return false;
  }
  const auto model_set = std::ranges::to<std::set>(model_names);
  const auto dataset_set = std::ranges::to<std::set>(dataset_names);
  if (detector.has_background()) return !detector.scores_label_0() || model_set != dataset_set;
  return !std::ranges::includes(model_set, dataset_set);
}

}  // namespace

std::string normalize_class_name(const std::string& name, const FoldTextFunction& fold_text) {
  // A single letter keeps its case: K and k are two chess pieces.
  if (name.size() == 1) return name;
  static const std::map<std::string, std::string> kVocToCoco = {{"aeroplane", "airplane"},
                                                                {"motorbike", "motorcycle"},
                                                                {"sofa", "couch"},
                                                                {"tvmonitor", "tv"}};
  const std::string key = remove_separators(fold_text(name));
  const auto synonym = kVocToCoco.find(key);
  return synonym == kVocToCoco.end() ? key : synonym->second;
}

OptionalIndices match_class_names(const std::vector<std::string>& names,
                                  const std::vector<std::string>& known_names,
                                  const FoldTextFunction& fold_text) {
  std::map<std::string, int64_t> index_by_name;
  std::multimap<std::string, int64_t> indices_by_key;
  for (const auto& [index, name] : std::views::enumerate(known_names)) {
    if (index_by_name.emplace(name, index).second)
      indices_by_key.emplace(normalize_class_name(name, fold_text), index);
  }
  OptionalIndices matches;
  for (const std::string& name : names) {
    std::optional<int64_t>& match = matches.emplace_back();
    if (const auto exact = index_by_name.find(name); exact != index_by_name.end()) {
      match = exact->second;
      continue;
    }
    const std::string key = normalize_class_name(name, fold_text);
    if (indices_by_key.count(key) == 1) match = indices_by_key.find(key)->second;
  }
  return matches;
}

int64_t get_first_class_label(const Detector& detector, const FoldTextFunction& fold_text) {
  const bool is_named_background =
      normalize_class_name(detector.categories().front().name, fold_text) == "background";
  return detector.has_background() && (!detector.scores_label_0() || is_named_background) ? 1 : 0;
}

std::optional<OptionalIndices> find_labels_by_name(const std::vector<std::string>& names,
                                                   const Detector& detector,
                                                   const FoldTextFunction& fold_text) {
  const auto model_names = detector.categories() | std::views::transform(&Category::name) |
                           std::ranges::to<std::vector>();
  if (has_placeholder_names(detector, model_names, names)) return std::nullopt;
  const int64_t first_label = get_first_class_label(detector, fold_text);
  OptionalIndices labels =
      match_class_names(names, {model_names.begin() + first_label, model_names.end()}, fold_text);
  for (std::optional<int64_t>& label : labels) {
    if (label) *label += first_label;
  }
  return labels;
}

}  // namespace nopad::detection
