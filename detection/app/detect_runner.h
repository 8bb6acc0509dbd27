// The implementation that `nopad detect` and `nopad-detect` share.
#pragma once

#include <nopad/detection/app/detect_options.h>
#include <nopad/detection/app/drawing.h>
#include <nopad/detection/app/json_writer.h>
#include <nopad/detection/app/pixel_conversion.h>

namespace nopad::app {

/// I/O that `nopad detect` implements with Python libraries, and nopad-detect with libvips.
struct IoCallbacks {
  /// Called concurrently, on background threads.
  std::function<std::expected<RawImage, std::string>(const fs::path&)> decode_image;
  /// Draws the labels on an RGB image, and encodes it. Throws c10::ValueError.
  std::function<std::string(const at::Tensor&, const std::vector<BoxLabel>&)> encode_jpeg;
  /// Called once for each file, in order, with a line for stdout and one for stderr. Either may be
  /// empty.
  std::function<void(const std::string& result, const std::string& diagnostic)> log_progress;
  /// Prints a message about the entire run on stderr.
  std::function<void(const std::string& message)> log_warning;
  /// Writes a JSON entry for each frame, writes an annotated video to `drawing` if that is set, and
  /// prints a summary. Returns an error if a frame cannot be decoded. Null without a video decoder.
  std::function<std::expected<void, std::string>(const fs::path& video,
                                                 const std::optional<fs::path>& drawing)>
      process_video{};
};

/// Validates `options` and all output paths, and then creates the directories and the JSON file.
JsonResultWriter open_outputs(const Detector& detector, const DetectOptions& options);

/// Runs `detector`, from `configure_detector`, on `options.files` while other threads decode the
/// next batch. Skips images that an interrupted run finished. Returns the number of failed files.
int64_t detect_files(const Detector& detector, const DetectOptions& options,
                     const IoCallbacks& callbacks, JsonResultWriter& json_writer);

}  // namespace nopad::app
