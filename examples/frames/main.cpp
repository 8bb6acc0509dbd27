// Finds people in a stream of raw BGR frames, the format of OpenCV's cv::Mat:
//
//   ffmpeg -i street.mp4 -s 640x360 -f rawvideo -pix_fmt bgr24 - | frames 640 360
#include <iostream>

#include <nopad/detection/detector.h>

namespace {

void detect_in_stream(int64_t width, int64_t height) {
  const auto detector =
      nopad::Detector::load(nopad::default_model_path(), {.score_threshold = 0.5});
  std::vector<uint8_t> pixels(width * height * 3);
  const std::array frames = {nopad::PixelView{
      .data = pixels.data(), .height = height, .width = width, .format = nopad::PixelFormat::kBgr}};
  for (int index = 0; std::cin.read(reinterpret_cast<char*>(pixels.data()), std::ssize(pixels));
       ++index) {
    const std::vector<std::vector<nopad::Detection>> results = detector.detect(frames);
    for (const nopad::Detection& detection : results[0]) {
      std::cout << index << ' ' << detector.categories()[detection.label].name << ' '
                << detection.score << ' ' << detection.x1 << ' ' << detection.y1 << ' '
                << detection.x2 << ' ' << detection.y2 << '\n';
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: frames WIDTH HEIGHT < frames.bgr\n";
    return 2;
  }
  try {
    detect_in_stream(std::stoi(argv[1]), std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
