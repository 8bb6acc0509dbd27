// Inference of YOLO models. One graph, "network", maps the pixels to the head's raw predictions.
// Its outputs are "boxes", "classes", "objectness", "extras" (mask coefficients, keypoints or
// angles) and, in a segmentation model, "prototypes".
#include <nopad/detection/pipeline.h>
#include <nopad/detection/stages/prototype_mask.h>
#include <nopad/detection/yolo/postprocess.h>

namespace nopad::detection {
namespace {

/// The height and width of `box_masks`. Image-sized masks come directly from the prototypes.
constexpr int64_t kYoloBoxMaskSize = 112;

/// Returns [K]: whether each mask has a foreground pixel in the padded input, not counting the
/// padding if `excludes_padding_from_masks`. `letterbox_params` is [images, 4]: scale_x, scale_y,
/// offset_x, offset_y.
at::Tensor compute_has_foreground(const ops::PrototypeMasks& masks,
                                  std::vector<double> letterbox_params,
                                  const PreparedImages& images, const YoloConfig& config) {
  for (auto params : std::views::chunk(letterbox_params, 4)) {
    params[0] = params[1] = 1;
    if (!config.excludes_padding_from_masks) params[2] = params[3] = 0;
  }
  return masks.find_nonempty_masks(
      letterbox_params, config.excludes_padding_from_masks ? images.resized : masks.padded_sizes);
}

void add_prototype_masks(std::vector<Detections>& results, const ops::PrototypeMasks& masks,
                         const std::vector<double>& letterbox_params,
                         const Layout& original_sizes) {
  const std::vector<at::Tensor> image_logits = masks.compute_logits(letterbox_params);
  const at::Tensor host_boxes = masks.boxes.values().cpu();
  const auto boxes = host_boxes.accessor<const float, 2>();
  for (int64_t image = 0; image < original_sizes.size(); ++image) {
    const at::Tensor logits = image_logits[image].cpu();
    const Size prototype_size = masks.prototypes.layout().sizes()[image];
    const auto stride =
        static_cast<float>(1.0 * masks.padded_sizes.sizes()[image].width / prototype_size.width);
    for (int64_t box_index = 0; box_index < logits.size(0); ++box_index) {
      const auto box = boxes[masks.boxes.offsets()[image] + box_index];
      // `axis` is 0 for x and 1 for y, as in `box` and `letterbox_params`.
      const auto make_axis = [&](int64_t axis, int64_t cell_count) {
        const auto scale = static_cast<float>(letterbox_params[4 * image + axis]);
        const auto offset = static_cast<float>(letterbox_params[4 * image + 2 + axis]);
        return MaskAxis{box[axis], box[axis + 2], stride, cell_count, offset, scale, masks.crop};
      };
      results[image].prototype_masks.push_back(std::make_shared<const PrototypeMask>(
          logits.const_data_ptr<float>() + box_index * prototype_size.pixels(),
          make_axis(1, prototype_size.height), make_axis(0, prototype_size.width),
          original_sizes.sizes()[image]));
    }
  }
}

class YoloPipeline : public Pipeline {
 public:
  explicit YoloPipeline(const PipelineBuilder& builder)
      : config_(builder.load_config<YoloConfig>()),
        network_(builder.load_image_program("network", config_.transform)) {
    using Task = YoloConfig::Task;
    const size_t level_count = config_.levels.size();
    const bool has_masks = config_.task == Task::kMask;
    get_checked_channel_count("boxes", level_count);
    get_checked_channel_count("objectness",
                              config_.box_encoding == BoxEncoding::kDistances ? 0 : level_count);
    const int64_t auxiliary_channel_count =
        get_checked_channel_count("extras", config_.task == Task::kBoxesOnly ? 0 : level_count);
    const int64_t prototype_count = get_checked_channel_count("prototypes", has_masks ? 1 : 0);
    const int64_t keypoint_count = config_.keypoint_count;
    TORCH_CHECK_VALUE(!has_masks || auxiliary_channel_count == prototype_count,
                      "the head must predict ", prototype_count, " mask coefficients, got ",
                      auxiliary_channel_count);
    TORCH_CHECK_VALUE(keypoint_count == 0 || auxiliary_channel_count == 2 * keypoint_count ||
                          auxiliary_channel_count == 3 * keypoint_count,
                      "the head must predict 2 or 3 values for each of ", keypoint_count,
                      " keypoints, got ", auxiliary_channel_count, " in total");
    traits_ = {.class_count =
                   get_checked_channel_count("classes", level_count) / config_.anchors_per_cell(),
               .keypoint_count = keypoint_count,
               .has_background = false,
               .can_predict_label_0 = true,
               .has_masks = has_masks,
               .has_rotated_boxes = config_.task == Task::kAngle,
               .evaluation_overrides = config_.evaluation_overrides};
  }

  const Config& config() const override { return config_; }

  std::vector<Detections> operator()(const PreparedImages& images,
                                     const Request& request) const override {
    const std::vector<Value> values = network_.run_on_images(images.job);
    const auto get_feature_maps = [&](const char* name) {
      return to_image_batches(filter_outputs(network_, values, name));
    };
    const Candidates selected =
        select_yolo_detections({get_feature_maps("boxes"), get_feature_maps("classes"),
                                get_feature_maps("objectness"), get_feature_maps("extras")},
                               apply_overrides(config_, request));
    if (traits_.has_masks)
      return attach_masks(selected, get_feature_maps("prototypes")[0], images, request);
    return make_yolo_detections(selected, images, config_, traits_.class_count)
        .to(request.output_device)
        .unbind();
  }

 private:
  /// Checks that `expected_count` outputs have `name`, and returns their common number of channels.
  int64_t get_checked_channel_count(const char* name, size_t expected_count) const {
    const std::vector<Shape> shapes = filter_outputs(network_, network_.output_shapes(), name);
    TORCH_CHECK_VALUE(shapes.size() == expected_count, "the network must have ", expected_count,
                      " outputs named ", name, ", got ", shapes.size());
    for (const Shape& shape : shapes) {
      TORCH_CHECK_VALUE(shape.type == Shape::kRagged && shape.channels() == shapes[0].channels(),
                        "the outputs named ", name,
                        " must be ragged feature maps with the same channel count at every level");
    }
    return shapes.empty() ? 0 : shapes[0].channels();
  }

  /// Returns the detections with their masks. Like Ultralytics, drops those with an empty mask.
  std::vector<Detections> attach_masks(const Candidates& selected, const ImageBatch& prototypes,
                                       const PreparedImages& images, const Request& request) const {
    const std::vector<double> letterbox_params =
        compute_letterbox(images, config_).scales_and_offsets;
    const auto make_masks = [&](const Candidates& candidates) {
      const BoxBatch boxes(candidates.boxes, candidates.offsets);
      return ops::PrototypeMasks{prototypes, candidates.auxiliary_values, boxes, images.padded,
                                 config_.mask_crop};
    };
    const Candidates kept = selected.filter(
        compute_has_foreground(make_masks(selected), letterbox_params, images, config_));
    const ops::PrototypeMasks masks = make_masks(kept);
    DetectionBatch detections = make_yolo_detections(kept, images, config_, traits_.class_count);
    if (request.compact_masks)
      detections.box_masks =
          masks.compute_box_masks(letterbox_params, detections.boxes, kYoloBoxMaskSize);
    std::vector<Detections> results = detections.to(request.output_device).unbind();
    if (!request.compact_masks) {
      for (auto [result, image_masks] :
           std::views::zip(results, masks.compute_image_masks(letterbox_params, images.original)))
        result.masks = image_masks.to(request.output_device);
    }
    if (request.returns_mask_logits)
      add_prototype_masks(results, masks, letterbox_params, images.original);
    return results;
  }

  YoloConfig config_;
  Program network_;
};

}  // namespace

std::unique_ptr<const Pipeline> make_yolo_pipeline(const PipelineBuilder& builder) {
  return std::make_unique<YoloPipeline>(builder);
}

}  // namespace nopad::detection
