#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace nopad {

/// Thrown if a normalization layer would compute its variance from a single value per channel. The
/// trainer catches this type to suggest a larger batch size.
class SingleValueStatisticsError : public c10::ValueError {
 public:
  explicit SingleValueStatisticsError(const std::string& message) : c10::ValueError(message) {}
};

}  // namespace nopad
