// Any input bytes must either be rejected with a c10::Error, or load as a detector that runs.
#include <algorithm>
#include <cstring>
#include <random>

#include <nopad/detection/detector.h>

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace {

constexpr size_t kHeaderOffset = sizeof(uint64_t);

/// Replaces a number in `header` with 2^k or 2^k - 1. Byte mutations would rarely leave valid JSON.
void replace_number(std::string& header, std::minstd_rand& random) {
  const size_t begin = header.find_first_of("0123456789", random() % header.size());
  if (begin == std::string::npos) return;
  const size_t end = header.find_first_not_of("0123456789.", begin);
  const uint64_t exponent = random() % 3 == 0 ? random() % 64 : random() % 8;
  std::string number = std::to_string((uint64_t{1} << exponent) - random() % 2);
  const uint64_t variant = random() % 12;
  if (variant == 0) number.insert(0, "-");
  if (variant == 1) number += "e30";
  if (variant == 2) number += "e-30";
  header.replace(begin, end - begin, number);
}

}  // namespace

/// Usually mutates only the JSON header and updates its size field, since the rest is tensor data.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned int seed) {
  std::minstd_rand random(seed);
  uint64_t header_size = 0;
  if (size > kHeaderOffset) std::memcpy(&header_size, data, kHeaderOffset);
  if (header_size == 0 || header_size > size - kHeaderOffset || random() % 16 == 0) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  std::string header(data + kHeaderOffset, data + kHeaderOffset + header_size);
  const std::string tensor_data(data + kHeaderOffset + header_size, data + size);
  if (random() % 2 == 0) {
    replace_number(header, random);
  } else {
    header.resize(header_size + 64);
    header.resize(
        LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(header.data()), header_size, header.size()));
  }
  header_size = header.size();
  const std::string file =
      std::string(reinterpret_cast<char*>(&header_size), kHeaderOffset) + header + tensor_data;
  if (file.size() > max_size) return size;
  std::ranges::copy(file, data);
  return file.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto file = std::as_bytes(std::span(data, size));
  try {
    nopad::Detector::from_memory(file, {.device = c10::kMeta});  // Rejects invalid files quickly.
    const auto detector = nopad::Detector::from_memory(file, {.min_size = 24, .max_size = 48});
    const nopad::Size image{8, 12};
    const std::vector<uint8_t> pixels(image.pixels() * 3, 200);
    const auto results =
        detector.detect({{{.data = pixels.data(), .height = image.height, .width = image.width}}});
    for (const nopad::Detection& detection : results[0]) {
      if (detector.has_masks()) nopad::encode_mask(detection, image);
    }
  } catch (const c10::Error&) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
