#pragma once

#include <nopad/detection/stages/config.h>

namespace nopad::detection {

/// The settings of a DETR-style detector, which has no anchor levels and no NMS.
/// docs/model-format.md describes their stored keys.
struct QueryConfig : Config {
  /// If true, as in DETR, a query has one class, and its last logit means "no object". Otherwise
  /// each (query, class) pair has an independent sigmoid score.
  bool has_softmax = false;

  static QueryConfig from_json(std::string_view text);

  int64_t count_classes(int64_t logit_count) const { return logit_count - (has_softmax ? 1 : 0); }
};

}  // namespace nopad::detection
