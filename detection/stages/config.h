// The settings that all detectors share. docs/model-format.md describes their keys in a model file.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nopad/detection/errors.h>
#include <nopad/ops/pipeline.h>

namespace nopad::detection {

/// The upper limit of `min_size` and `fixed_size`, in pixels.
inline constexpr int64_t kMaxShortSide = 1 << 13;

/// The upper limit of every configured count of candidates, proposals or detections.
inline constexpr int64_t kMaxBoxes = 100'000;

/// Resizing, padding and normalization of the input images.
struct TransformConfig {
  /// Target lengths of the short side. Training samples one per image; inference uses the last.
  std::vector<int64_t> min_sizes;
  int64_t max_size = 0;
  /// If set, either one replaces `min_sizes` and `max_size`. Images are stretched to `fixed_size`,
  /// or scaled to fit in `letterbox_size` with their aspect ratio unchanged.
  std::optional<Size> fixed_size, letterbox_size;
  /// Resized sizes are rounded down by default. `rounds_to_nearest` rounds both dimensions to the
  /// nearest pixel (Ultralytics), and `rounds_short_side` only the short side (transformers).
  bool rounds_to_nearest = false, rounds_short_side = false;
  int64_t size_multiple = 1;      // each dimension is resized to its nearest multiple of this
  int64_t max_size_multiple = 1;  // the option `max_size` is rounded up to a multiple of this
  bool antialias = false, resize_in_training = true;

  int64_t size_divisible = 1;       // each dimension is padded to a multiple of this
  std::optional<Size> padded_size;  // replaces `size_divisible`: all images are padded to this
  ops::LetterboxOptions letterbox;

  std::vector<double> mean, std;  // in the channel order of the network's input
  bool is_bgr = false;            // whether that order starts with blue, green and red
  /// True for YOLOX models of file format version 3, whose graph converts RGB to BGR itself.
  bool graph_reverses_channels = false;

  int64_t tile_size = 0;              // larger images are split into tiles; 0 disables tiling
  std::optional<double> white_level;  // the full-scale value of integer pixels of over 8 bits
};

/// The thresholds and limits with which post-processing selects detections from candidates.
struct SelectionOptions {
  double score_threshold = 0, nms_threshold = 0;
  int64_t detections_per_image = 0;
  bool has_nms = true;
  /// With NMS, a box also suppresses boxes of other classes. Without NMS, a grid cell or a query
  /// yields only its highest-scoring class.
  bool is_class_agnostic = false;
  /// YOLO only: if true, every class of a grid cell is an NMS candidate, not only the top class.
  bool is_multi_label = false;
  std::vector<int64_t> labels;  // the classes to detect, sorted; empty means all
  /// Top-k limits never drop a candidate with at least this score. NMS still can.
  std::optional<double> always_keep_score;
};

/// Overrides of the model's SelectionOptions, set by methods like Detector::with_score_threshold.
struct SelectionOverrides {
  std::optional<double> score_threshold{}, nms_threshold{};
  std::optional<int64_t> detections_per_image{};
  bool is_multi_label = false;
  std::vector<int64_t> labels{};
  std::optional<double> always_keep_score{};

  void apply_to(SelectionOptions& selection) const;
};

struct Config {
  /// One feature map of the backbone.
  struct Level {
    std::string name;
    Size stride;
    std::vector<std::array<double, 4>> anchors;  // x1, y1, x2, y2, centered on the origin
  };

  TransformConfig transform;
  SelectionOptions selection;
  std::vector<Level> levels;
  /// If false, the anchor stride is torchvision's: floor(image size / feature map size).
  bool anchors_at_true_strides = false;
  /// Whether the model runs at only one input size, as an SSD and some ONNX exports do.
  bool requires_fixed_size = false;

  /// Reads only the settings that all detectors share.
  static Config from_json(std::string_view text);
};

void check_transform(const TransformConfig& transform);
void check_tile_size(int64_t tile_size);

/// Returns the `max_size` to use when only `min_size` is requested. It allows a short side of
/// `min_size` up to an aspect ratio of 4, and bounds the memory of more elongated images.
int64_t compute_default_max_size(int64_t min_size, int64_t model_max_size);

}  // namespace nopad::detection
