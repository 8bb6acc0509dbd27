#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <nopad/detection/detections.h>
#include <nopad/nested/image_batch.h>
#include <nopad/ops/precision.h>

namespace nopad {

namespace detection {
struct ModelFile;
struct SelectionOverrides;
}  // namespace detection

/// The class that a label denotes.
struct Category {
  std::string name;
  std::variant<int64_t, std::string> id;  // the category id in the training data
};

/// kBands is interleaved multispectral data with the model's number of input channels.
enum class PixelFormat : uint8_t { kRgb, kBgr, kRgba, kBgra, kGrey, kBands };

/// The order of the first three channels of a network's input.
enum class ChannelOrder : uint8_t { kRgb, kBgr };

/// `name` is "rgb" or "bgr".
ChannelOrder parse_channel_order(std::string_view name);

/// A non-owning, read-only view of an 8-bit image in host memory.
struct PixelView {
  const uint8_t* data = nullptr;
  int64_t height = 0, width = 0;
  int64_t row_stride = 0;  // in bytes; 0 if the rows are contiguous
  PixelFormat format = PixelFormat::kRgb;
};

struct DetectorOptions {
  c10::Device device = c10::kCPU;
  /// The dtype of the layers: float32, bfloat16 or float16. Results are always float32.
  at::ScalarType dtype = at::kFloat;
  /// The thread count of each call. The default is min(at::get_num_threads(), available CPUs).
  std::optional<int> threads{};
  /// The maximum number of resized pixels that are processed at a time. A larger batch is split.
  /// Each image counts as max(its pixel count, the memory of the heads expressed in pixels).
  std::optional<int64_t> batch_pixels{};
  /// Whether tensor results have `box_masks` instead of `masks`. The default is true with tiling.
  std::optional<bool> compact_masks{};
  /// These four override the values in the model file.
  std::optional<double> score_threshold{}, nms_threshold{};
  std::optional<int64_t> min_size{}, max_size{};
  /// kFast and kInt8 require a `dtype` of float32.
  Precision precision = Precision::kExact;
  /// The tile size in pixels, which overrides the model file; 0 disables tiling. A higher or wider
  /// image is processed both in full and in overlapping tiles. Each tile is resized by the same
  /// factor as an image of `tile` x `tile` pixels.
  std::optional<int64_t> tile{};
  /// Overrides the model's maximum. With tiling, it applies to each tile and to the merged result.
  std::optional<int64_t> detections_per_image{};
  /// If not empty, these replace the names of all labels. The background's name may be omitted.
  std::vector<std::string> class_names{};
  /// If not empty, all other classes are dropped before top-k and NMS. Each entry is a class name
  /// or, if no class has that name, a label as a string, such as "3".
  std::vector<std::string> classes{};
  /// Whether a box also suppresses boxes of other classes. In a model without NMS, whether a grid
  /// cell or a query yields only its highest-scoring class.
  std::optional<bool> class_agnostic_nms{};
  /// These override preprocessing: pixels in [0, 1] are reordered to `channel_order`, and then
  /// normalized as (pixel - mean) / std. `mean` and `std` have one value, or one for each channel.
  /// Callers still pass images in the same format.
  std::vector<double> mean{}, std{};
  std::optional<ChannelOrder> channel_order{};
};

/// Runs a model file without Python. It is thread-safe, and copies share weights and buffers.
///
/// An invalid file, option or image throws c10::ValueError, or c10::TypeError for a dtype. A failed
/// allocation throws c10::Error or std::bad_alloc. The detector remains usable after any exception.
class Detector {
 public:
  static Detector load(const std::filesystem::path& path, const DetectorOptions& options = {});
  /// `bytes` are the contents of a model file, and may be freed after the call.
  static Detector from_memory(std::span<const std::byte> bytes,
                              const DetectorOptions& options = {});
  explicit Detector(const detection::ModelFile& file, const DetectorOptions& options = {});

  /// `images` are RGB, uint8 in 0-255 or float in 0-1, on any device.
  /// The results are on the detector's device.
  std::vector<Detections> operator()(const ImageBatch& images) const;

  /// Returns the same tensors for images in host memory. On the CPU, they are not copied.
  std::vector<Detections> detect_as_tensors(std::span<const PixelView> images) const;

  /// Returns a copy with another `score_threshold`. Copies are cheap enough to make for one call.
  Detector with_score_threshold(double score_threshold) const;

  /// Returns a copy that detects only `labels`, like the option `classes`. Empty means all labels.
  Detector with_labels(std::vector<int64_t> labels) const;

  /// Returns a copy in which top-k limits, such as `detections_per_image`, drop only scores below
  /// `min_score`. The merged result of a tiled image is not limited at all.
  Detector without_detection_limit(double min_score) const;

  /// Returns a copy with a YOLO model's evaluation settings; explicit options take precedence.
  /// `max_object_count` is the maximum number of ground-truth objects in an image. If it exceeds
  /// the evaluation `detections_per_image`, that limit is raised.
  Detector for_measuring_ap(int64_t max_object_count = 0) const;

  /// Returns each image's detections, sorted by descending score. Color images are converted to
  /// grayscale for a one-channel model. A four-channel model requires RGBA or BGRA.
  std::vector<std::vector<Detection>> detect(std::span<const PixelView> images) const;

  /// These return the model's values, after options and the methods above have overridden them.
  double score_threshold() const;
  int64_t detections_per_image() const;
  /// The score threshold with the best F1 on the validation set, if training stored one.
  std::optional<double> best_threshold() const;

  /// The classes, indexed by label.
  const std::vector<Category>& categories() const;
  /// Whether label 0 is the background. False for YOLO and Hugging Face models.
  bool has_background() const;
  /// Whether a detection can have label 0. RetinaNet and FCOS can, despite `has_background`.
  bool scores_label_0() const;
  /// The number of input channels: 3 for color, 1 for grayscale, or any other count.
  int64_t channel_count() const;
  /// The white level, such as 4096, if the model was trained on integer pixels of over 8 bits. Its
  /// 8-bit input was then `value * 256 / white`.
  std::optional<double> white() const;
  bool has_masks() const;
  bool has_rotated_boxes() const;
  /// The number of keypoints of a detection, which may be 0.
  int64_t keypoint_count() const;
  /// The pairs of keypoint indices that a visualization connects.
  const std::vector<std::array<int64_t, 2>>& skeleton() const;

 private:
  struct Model;
  Detector with_overrides(detection::SelectionOverrides overrides) const;

  std::shared_ptr<const Model> model_;
  std::shared_ptr<const detection::SelectionOverrides> overrides_;
};

/// Returns the path of the small person detector that is installed next to the library.
std::filesystem::path default_model_path();

}  // namespace nopad
