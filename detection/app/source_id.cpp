#include <format>
#include <fstream>
#include <random>

#include <nopad/detection/app/source_id.h>

namespace nopad::app {
namespace {

constexpr uint64_t kFnvOffsetBasis = 0xcbf29ce484222325, kFnvPrime = 0x100000001b3;

uint64_t update_hash(uint64_t hash, std::string_view bytes) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * kFnvPrime;
  return hash;
}

std::string format_hash(uint64_t hash) { return std::format("{:0{}x}", hash, kHashLength); }

}  // namespace

std::string compute_hash(std::string_view bytes) {
  return format_hash(update_hash(kFnvOffsetBasis, bytes));
}

SourceId compute_source_id(const fs::path& path) {
  uint64_t hash = kFnvOffsetBasis;
  std::error_code error;
  if (fs::is_regular_file(path, error)) {
    std::string buffer(size_t{1} << 16, '\0');
    for (std::ifstream stream(path, std::ios::binary); stream;) {
      const size_t byte_count = stream.read(buffer.data(), std::ssize(buffer)).gcount();
      hash = update_hash(hash, {buffer.data(), byte_count});
    }
  } else {
    hash = update_hash(hash, std::to_string(std::random_device()()));
  }
  return {format_hash(hash), compute_hash(fs::weakly_canonical(path, error).native())};
}

}  // namespace nopad::app
