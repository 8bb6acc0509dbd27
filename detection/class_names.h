// Matches class names across spellings. Evaluation, training and the detect commands all use it.
#pragma once

#include <functional>

#include <nopad/detection/detector.h>

namespace nopad::detection {

/// Returns the case-folded NFKC form of its argument. Callers supply their own Unicode library.
using FoldTextFunction = std::function<std::string(const std::string&)>;

using OptionalIndices = std::vector<std::optional<int64_t>>;

/// Folds case and Unicode form, removes separators, and maps Pascal VOC names to their COCO names.
std::string normalize_class_name(const std::string& name, const FoldTextFunction& fold_text);

/// Returns the index in `known_names` of each of `names`. An exact match is preferred to a unique
/// match after `normalize_class_name`. A name with neither gets nullopt.
OptionalIndices match_class_names(const std::vector<std::string>& names,
                                  const std::vector<std::string>& known_names,
                                  const FoldTextFunction& fold_text);

/// Returns 1 if label 0 is the background, and otherwise 0.
int64_t get_first_class_label(const Detector& detector, const FoldTextFunction& fold_text);

/// Returns the model's label for each of `names`, or nullopt if the model has no class names.
std::optional<OptionalIndices> find_labels_by_name(const std::vector<std::string>& names,
                                                   const Detector& detector,
                                                   const FoldTextFunction& fold_text);

}  // namespace nopad::detection
