#pragma once

#include <nopad/detection/class_names.h>

namespace nopad::detection {

/// Returns the labels of `classes`, whose entries are class names (see `match_class_names`) or
/// labels as strings, such as "3". Throws c10::ValueError for an unknown class.
std::vector<int64_t> find_class_labels(const std::vector<std::string>& classes,
                                       const Detector& detector, const FoldTextFunction& fold_case);

/// Lowercases only ASCII letters. The default for `fold_case`: libnopad has no Unicode tables.
std::string fold_ascii_case(std::string text);

}  // namespace nopad::detection
