// Writes the outputs of --draw (drawings: annotated images and videos) and --crops.
#pragma once

#include <c10/util/FunctionRef.h>

#include <nopad/detection/app/detect_runner.h>
#include <nopad/detection/app/overwrite_guard.h>

namespace nopad::app {

/// Each output stores the SourceId of its input, and replaces only an output of that same input.
/// If another file has its name, it gets a copy number, as in NAME.boxes-2.jpg. Every `index` is an
/// index into DetectOptions::files.
class VisualizationWriter {
 public:
  explicit VisualizationWriter(const DetectOptions& options);

  /// The path of the drawing, NAME.boxes.jpg or NAME.boxes.mp4, if no other file has that name.
  fs::path get_preferred_drawing_path(size_t index) const;

  /// Writes the requested crops and drawing, and returns their paths. It may modify `pixels`.
  std::vector<fs::path> write(size_t index, const SourceId& source, const at::Tensor& pixels,
                              const std::vector<Detection>& detections,
                              const ClassMetadata& metadata, const IoCallbacks& callbacks);

  /// Reserves the path of a video's drawing, and calls `draw`, which may replace the file there.
  void draw_video(size_t index, c10::function_ref<void(const fs::path&)> draw) const;

 private:
  fs::path get_relative_path(size_t index, const std::string& suffix, int copy_number) const;
  fs::path get_drawing_path(size_t index, int copy_number) const;
  void index_existing_crops();
  int choose_drawing_copy_number(size_t index, const SourceId& source) const;
  int choose_crop_copy_number(size_t index, const SourceId& source);

  const DetectOptions* options_;
  std::vector<int> preferred_copy_numbers_;  // N for the Nth input with the same output name
  OverwriteGuard guard_;
  /// The crops of all classes, by their path in the class's directory without the N of ".cropN".
  std::multimap<fs::path, fs::path> existing_crops_;
  bool has_indexed_crops_ = false;
  std::set<fs::path> written_drawings_;
};

}  // namespace nopad::app
