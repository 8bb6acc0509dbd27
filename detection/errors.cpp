#include <filesystem>

#include <nopad/detection/errors.h>

namespace nopad::detection {

std::string get_error_message(const std::exception& error) {
  if (const auto* file_error = dynamic_cast<const std::filesystem::filesystem_error*>(&error)) {
    return file_error->path1().string() + ": " + file_error->code().message();
  }
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace nopad::detection
