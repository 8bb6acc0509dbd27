// The interface between Detector and the model families (groups of architectures): "rcnn", "dense"
// (RetinaNet, FCOS, SSD), "query" (DETR-style) and "yolo". A Program is an executable graph.
#pragma once

#include <memory>
#include <ranges>

#include <nopad/detection/detector.h>
#include <nopad/detection/format/graphs.h>
#include <nopad/detection/graph/program.h>
#include <nopad/detection/stages/detection_batch.h>

namespace nopad::detection {

/// Runs the graphs of a model file, with the family's processing stages between them.
class Pipeline {
 public:
  /// Properties of the loaded model.
  struct Traits {
    int64_t class_count = 0, keypoint_count = 0;
    bool has_background = true;        // whether label 0 is reserved for the background
    bool can_predict_label_0 = false;  // true without a background, and in RetinaNet and FCOS
    bool has_masks = false, has_rotated_boxes = false;
    /// The heads' memory for one image, as input pixels. Each image counts as at least this many
    /// pixels toward `batch_pixels`.
    int64_t head_memory_in_pixels = 0;
    int64_t proposal_count = 0;                 // for each image; 0 if the family has no proposals
    SelectionOverrides evaluation_overrides{};  // the reference settings for measuring AP
  };

  /// The options of one call.
  struct Request {
    SelectionOverrides overrides;
    bool compact_masks;  // whether to return `box_masks` instead of image-sized `masks`
    c10::Device output_device;
    bool returns_mask_logits = false;  // YOLO only: whether to fill `Detections::prototype_masks`
    int64_t proposal_multiplier = 1;   // multiplies the RPN's pre_nms_top_n and post_nms_top_n
  };

  static std::unique_ptr<const Pipeline> load(const ModelFile& file,
                                              const DetectorOptions& options);
  virtual ~Pipeline() = default;

  /// Returns the detections of each image, in the coordinates of the original image.
  virtual std::vector<Detections> operator()(const PreparedImages& images,
                                             const Request& request) const = 0;
  virtual const Config& config() const = 0;
  const Traits& traits() const { return traits_; }

 protected:
  Traits traits_;
};

/// Loads the config and the graphs of a model file for a family's pipeline.
class PipelineBuilder {
 public:
  PipelineBuilder(const ModelFile& file, const DetectorOptions& options)
      : file_(&file), options_(&options), graphs_(read_graphs(file)) {}

  /// Parses the model's config, and applies the overrides in the DetectorOptions.
  template <typename FamilyConfig>
  FamilyConfig load_config() const {
    auto config = with_error_context(
        "config", [&] { return FamilyConfig::from_json(file_->get_metadata("config")); });
    apply_options(config);
    return config;
  }

  Program load_program(const std::string& name, std::vector<Shape> inputs,
                       std::optional<int64_t> max_image_pixels = {}) const;
  /// Loads a graph whose input is the preprocessed images.
  Program load_image_program(const std::string& name, const TransformConfig& transform) const;
  /// Loads the backbone, and checks that it returns a ragged feature map for each level.
  Program load_backbone(const Config& config) const;

 private:
  void apply_options(Config& config) const;

  const ModelFile* file_;
  const DetectorOptions* options_;
  Graphs graphs_;
};

std::unique_ptr<const Pipeline> make_rcnn_pipeline(const PipelineBuilder& builder);
std::unique_ptr<const Pipeline> make_dense_pipeline(const PipelineBuilder& builder);
std::unique_ptr<const Pipeline> make_query_pipeline(const PipelineBuilder& builder);
std::unique_ptr<const Pipeline> make_yolo_pipeline(const PipelineBuilder& builder);

template <typename FamilyConfig>
FamilyConfig apply_overrides(FamilyConfig config, const Pipeline::Request& request) {
  request.overrides.apply_to(config.selection);
  return config;
}

/// Returns `outputs[i]` for every output i of `program` that is named `name`.
template <typename T>
std::vector<T> filter_outputs(const Program& program, const std::vector<T>& outputs,
                              std::string_view name) {
  std::vector<T> matches;
  for (const auto& [declaration, output] : std::views::zip(program.graph().outputs, outputs)) {
    if (declaration.name == name) matches.push_back(output);
  }
  return matches;
}

/// Throws c10::ValueError unless all `values` are ragged.
std::vector<ImageBatch> to_image_batches(c10::ArrayRef<Value> values);

}  // namespace nopad::detection
