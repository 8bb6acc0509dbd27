// A worker of interfaces.py. Each line of the standard input is a call count. After that many calls
// of the C++ interface, the program prints the last call's detection count.
#include <fstream>
#include <iostream>
#include <string_view>

#include <nopad/detection/detector.h>

namespace {

size_t detect_objects(const nopad::Detector& detector, const nopad::PixelView& image) {
  const std::vector<nopad::Detection> detections = std::move(detector.detect({&image, 1})[0]);
  if (detector.has_masks()) {
    for (const nopad::Detection& detection : detections)
      nopad::paste_mask(detection, {image.height, image.width});
  }
  return detections.size();
}

void serve_requests(char** argv) {
  const bool reloads_model = std::string_view(argv[1]) == "load";
  const int64_t height = std::stoi(argv[4]), width = std::stoi(argv[5]);
  const nopad::DetectorOptions options{.threads = std::stoi(argv[7]),
                                       .max_size = std::stoi(argv[6])};
  std::vector<uint8_t> pixels(height * width * 3);
  std::ifstream stream(argv[3], std::ios::binary);
  stream.exceptions(std::ios::failbit);
  stream.read(reinterpret_cast<char*>(pixels.data()), std::ssize(pixels));
  const nopad::PixelView image{.data = pixels.data(), .height = height, .width = width};
  auto detector = nopad::Detector::load(argv[2], options);
  for (int call_count = 0; std::cin >> call_count;) {
    size_t detection_count = 0;
    for (int call = 0; call < call_count; ++call) {
      if (reloads_model) detector = nopad::Detector::load(argv[2], options);
      detection_count = detect_objects(detector, image);
    }
    std::cout << detection_count << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 8) {
    std::cerr << "usage: time_cpp_api detect|load MODEL IMAGE.rgb HEIGHT WIDTH MAX_SIZE THREADS\n";
    return 2;
  }
  try {
    serve_requests(argv);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
