#include <algorithm>

#include <nopad/detection/pipeline.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad::detection {
namespace {

/// Applies `mean`, `std` and `channel_order`. The options use the source ONNX model's channel
/// order, so `transform.graph_reverses_channels` reverses `mean` and `std`, and swaps RGB with BGR.
void apply_normalization_options(const DetectorOptions& options, TransformConfig& transform) {
  const size_t channel_count = transform.mean.size();
  const auto override_values = [&](const char* name, const std::vector<double>& requested,
                                   std::vector<double>& values) {
    if (requested.empty()) return;
    TORCH_CHECK_VALUE(requested.size() == 1 || requested.size() == channel_count, name,
                      " must have 1 value or one for each of the ", channel_count,
                      " channels, got ", requested.size());
    values = requested;
    values.resize(channel_count, requested[0]);
    if (transform.graph_reverses_channels) std::ranges::reverse(values);
  };
  override_values("mean", options.mean, transform.mean);
  override_values("std", options.std, transform.std);
  if (!options.channel_order) return;
  TORCH_CHECK_VALUE(!transform.graph_reverses_channels || channel_count == 3,
                    "channel_order cannot change in a YOLOX model of format version 3 with ",
                    channel_count, " channels: convert its ONNX file again");
  transform.is_bgr =
      (options.channel_order == ChannelOrder::kBgr) != transform.graph_reverses_channels;
  check_transform(transform);
}

/// Returns about how many pixels a resized image can have.
int64_t estimate_max_image_pixels(const TransformConfig& transform) {
  for (const auto& size : {transform.padded_size, transform.fixed_size, transform.letterbox_size}) {
    if (size) return size->pixels();
  }
  const int64_t long_side = std::min(transform.max_size, Layout::kMaxSide);
  return long_side * std::min(transform.min_sizes.back(), long_side);
}

}  // namespace

std::unique_ptr<const Pipeline> Pipeline::load(const ModelFile& file,
                                               const DetectorOptions& options) {
  const std::string& family = file.get_metadata("family");
  if (family == "rcnn") return make_rcnn_pipeline({file, options});
  if (family == "dense") return make_dense_pipeline({file, options});
  if (family == "query") return make_query_pipeline({file, options});
  if (family == "yolo") return make_yolo_pipeline({file, options});
  TORCH_CHECK_VALUE(family != "network",
                    "the model has no detection head that nopad supports: open it with Network");
  TORCH_CHECK_VALUE(false, "the family \"", family, "\" needs a newer nopad");
}

void PipelineBuilder::apply_options(Config& config) const {
  const DetectorOptions& options = *options_;
  SelectionOptions& selection = config.selection;
  TORCH_CHECK_VALUE(selection.has_nms || !options.nms_threshold,
                    "nms_threshold is set, but this model has no NMS");
  SelectionOverrides{options.score_threshold, options.nms_threshold, options.detections_per_image}
      .apply_to(selection);
  selection.is_class_agnostic = options.class_agnostic_nms.value_or(selection.is_class_agnostic);

  TransformConfig& transform = config.transform;
  apply_normalization_options(options, transform);
  transform.tile_size = options.tile.value_or(transform.tile_size);
  if (!options.min_size && !options.max_size) return;
  TORCH_CHECK_VALUE(!transform.padded_size, "this network runs only at its exported size, ",
                    transform.padded_size.value_or(Size{}), ": omit min_size and max_size");
  TORCH_CHECK_VALUE(!config.requires_fixed_size,
                    "SSD has a fixed size: omit min_size and max_size");
  transform.fixed_size = transform.letterbox_size = std::nullopt;
  if (options.min_size) {
    transform.min_sizes = {*options.min_size};
    transform.max_size = compute_default_max_size(*options.min_size, transform.max_size);
  }
  if (options.max_size) {
    const int64_t multiple = transform.max_size_multiple;
    transform.max_size = ceil_div(std::min(*options.max_size, INT64_MAX / 2), multiple) * multiple;
  }
}

Program PipelineBuilder::load_program(const std::string& name, std::vector<Shape> inputs,
                                      std::optional<int64_t> max_image_pixels) const {
  TORCH_CHECK_VALUE(graphs_.contains(name), "the model has no graph named ", name);
  return Program::for_inference(graphs_.at(name), std::move(inputs), file_->tensors,
                                at::dtype(options_->dtype).device(options_->device),
                                options_->precision, max_image_pixels);
}

Program PipelineBuilder::load_image_program(const std::string& name,
                                            const TransformConfig& transform) const {
  constexpr int64_t kShapeInferenceSize = 1024;  // the image height and width for shape checks
  const Size resized = transform.fixed_size.value_or(compute_resized_size(
      {1, 1}, kShapeInferenceSize, kShapeInferenceSize, transform.size_multiple));
  const Size padded = compute_padded_layout(Layout({resized}), transform).sizes()[0];
  return load_program(name, {Shape::make_nchw(Shape::kRagged, std::ssize(transform.mean), padded)},
                      estimate_max_image_pixels(transform));
}

Program PipelineBuilder::load_backbone(const Config& config) const {
  Program backbone = load_image_program("backbone", config.transform);
  const std::vector<Shape>& outputs = backbone.output_shapes();
  const int64_t ragged_count = std::ranges::count(outputs, Shape::kRagged, &Shape::type);
  TORCH_CHECK_VALUE(outputs.size() == config.levels.size() && ragged_count == std::ssize(outputs),
                    "the backbone must return a feature map for each of the ", config.levels.size(),
                    " levels, got ", outputs.size(), " outputs, of which ", ragged_count,
                    " are ragged");
  return backbone;
}

std::vector<ImageBatch> to_image_batches(c10::ArrayRef<Value> values) {
  std::vector<ImageBatch> batches;
  batches.reserve(values.size());
  for (const Value& value : values) {
    TORCH_CHECK_VALUE(value.layout,
                      "a head must return ragged feature maps, got a non-ragged tensor");
    batches.push_back(value.to_image_batch());
  }
  return batches;
}

}  // namespace nopad::detection
