// Helpers that add context to errors and check arguments.
#pragma once

#include <c10/util/Exception.h>

#include <string>
#include <string_view>
#include <type_traits>

namespace nopad::detection {

/// Returns the message of `error`, without the stack trace that torch appends.
std::string get_error_message(const std::exception& error);

/// Calls `function`, and rethrows any exception as a c10::ValueError prefixed with `context`.
template <typename Function>
auto with_error_context(const std::string& context, const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    C10_THROW_ERROR(ValueError, context + ": " + get_error_message(error));
  }
}

/// Throws unless min <= value <= max. In each check, `name` describes the value in the message.
template <typename T>
void check_range(std::string_view name, T value, std::type_identity_t<T> min,
                 std::type_identity_t<T> max) {
  TORCH_CHECK_VALUE(value >= min && value <= max, name, " must be from ", min, " to ", max,
                    ", got ", value);
}

template <typename T>
void check_limit(std::string_view name, T value, std::type_identity_t<T> limit) {
  TORCH_CHECK_VALUE(value <= limit, name, " (", value, ") is over the limit of ", limit);
}

template <typename T>
void check_equal(std::string_view name, const T& actual, const std::type_identity_t<T>& expected) {
  TORCH_CHECK_VALUE(actual == expected, name, " must be ", expected, ", got ", actual);
}

}  // namespace nopad::detection
