#include <algorithm>

#include <nopad/detection/class_selection.h>

namespace nopad::detection {

std::vector<int64_t> find_class_labels(const std::vector<std::string>& classes,
                                       const Detector& detector,
                                       const FoldTextFunction& fold_case) {
  const int64_t first_label = get_first_class_label(detector, fold_case);
  std::vector<std::string> names, label_strings;
  for (int64_t label = first_label; label < std::ssize(detector.categories()); ++label) {
    names.push_back(detector.categories()[label].name);
    label_strings.push_back(std::to_string(label));
  }
  const auto name_indices = match_class_names(classes, names, fold_case);
  std::vector<int64_t> labels;
  for (size_t i = 0; i < classes.size(); ++i) {
    const int64_t matched_index = name_indices[i].value_or(
        std::ranges::find(label_strings, classes[i]) - label_strings.begin());
    TORCH_CHECK_VALUE(matched_index < std::ssize(names), "classes: the model has no class \"",
                      classes[i], "\"; its classes are ", c10::Join(", ", names));
    // If several labels have the requested name, all of them are selected.
    for (int64_t class_index = 0; class_index < std::ssize(names); ++class_index) {
      if (class_index == matched_index ||
          (name_indices[i] && names[class_index] == names[matched_index]))
        labels.push_back(first_label + class_index);
    }
  }
  return labels;
}

std::string fold_ascii_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

}  // namespace nopad::detection
