#pragma once

#include <c10/util/Exception.h>
#include <gmock/gmock.h>

namespace nopad {

/// Matches a function that throws a c10::Error whose message contains `text`.
inline auto throws_error_with(const std::string& text) {
  return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text));
}

}  // namespace nopad
