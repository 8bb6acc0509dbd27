// Inference of Faster, Mask and Keypoint R-CNN.
#include <ATen/ops/cat.h>

#include <nopad/detection/pipeline.h>
#include <nopad/detection/rcnn/mask_keypoint_heads.h>
#include <nopad/detection/rcnn/rpn.h>

namespace nopad::detection {
namespace {

/// Estimates the ROI heads' memory for one image, as the number of input pixels for which the
/// backbone needs the same memory. A bin is one element of an ROI align output grid.
int64_t estimate_roi_memory_in_pixels(const RcnnConfig& config, int64_t class_count) {
  constexpr int64_t kPixelsPerBoxBin = 4, kClassesPerPixel = 4;
  constexpr int64_t kPixelsPerMaskBin = 24;  // mask and keypoint heads upsample their features
  int64_t memory_in_pixels =
      config.rpn.inference.post_nms_top_n *
      (kPixelsPerBoxBin * config.box_pooler.output_size.pixels() + class_count / kClassesPerPixel);
  for (const auto& pooler : {config.mask_pooler, config.keypoint_pooler}) {
    const int64_t bin_count = pooler ? pooler->output_size.pixels() : 0;
    memory_in_pixels = std::max(
        memory_in_pixels, config.selection.detections_per_image * kPixelsPerMaskBin * bin_count);
  }
  return memory_in_pixels;
}

/// The pooler, the head and the predictor for boxes, masks or keypoints.
struct RoiHead {
  /// `name` is "box", "mask" or "keypoint".
  RoiHead(const PipelineBuilder& builder, const std::string& name, const RcnnConfig::Pooler& pooler,
          const Program& backbone)
      : pooler(pooler),
        head(builder.load_program(
            "roi_heads." + name + "_head",
            {Shape::make_nchw(Shape::kDense, backbone.output_shapes()[pooler.levels[0]].channels(),
                              pooler.output_size)})),
        predictor(builder.load_program("roi_heads." + name + "_predictor", head.output_shapes())),
        is_box_head(name == "box") {
    const std::vector<Shape>& outputs = predictor.output_shapes();
    const int64_t count = is_box_head ? 2 : 1, rank = is_box_head ? 2 : 4;
    TORCH_CHECK_VALUE(std::ssize(outputs) == count && outputs[0].rank() == rank, "the ", name,
                      " predictor must return ", count, " tensors of ", rank, " dimensions, got ",
                      outputs.size(), " of ", outputs.at(0).rank());
  }

  int64_t output_channels() const { return predictor.output_shapes()[0].channels(); }

  std::vector<at::Tensor> predict(const std::vector<ImageBatch>& features,
                                  const BoxBatch& boxes) const {
    at::Tensor pooled = pool_boxes(features, boxes, pooler);
    const int64_t count = boxes.values().size(0);
    // A Program cannot run on an empty batch, so one dummy box is passed and its output discarded.
    if (count == 0) pooled = pooled.new_zeros({1, pooled.size(1), pooled.size(2), pooled.size(3)});
    // Mask and keypoint heads have large activations, so they process the boxes in chunks.
    constexpr int64_t kChunkBoxCount = 1024;
    if (!is_box_head && pooled.is_cpu() && count > kChunkBoxCount) {
      std::vector<at::Tensor> logits;
      for (const at::Tensor& chunk : pooled.split(kChunkBoxCount))
        logits.push_back(predictor(head({Value(chunk)}))[0].tensor);
      return {at::cat(logits)};
    }
    std::vector<Value> inputs;
    inputs.emplace_back(std::move(pooled));  // moved, so that the head can free it early
    std::vector<at::Tensor> outputs;
    for (const Value& output : predictor(head(std::move(inputs))))
      outputs.push_back(output.tensor.narrow(0, 0, count));
    return outputs;
  }

  RcnnConfig::Pooler pooler;
  Program head, predictor;
  bool is_box_head;
};

class RcnnPipeline : public Pipeline {
 public:
  explicit RcnnPipeline(const PipelineBuilder& builder)
      : config_(builder.load_config<RcnnConfig>()),
        backbone_(builder.load_backbone(config_)),
        rpn_head_(builder.load_program("rpn.head", backbone_.output_shapes())),
        box_head_(builder, "box", config_.box_pooler, backbone_) {
    TORCH_CHECK_VALUE(rpn_head_.output_shapes().size() == 2 * config_.levels.size(),
                      "the RPN head must return scores and deltas for each of the ",
                      config_.levels.size(), " levels, got ", rpn_head_.output_shapes().size(),
                      " outputs");
    if (config_.mask_pooler) mask_head_.emplace(builder, "mask", *config_.mask_pooler, backbone_);
    if (config_.keypoint_pooler)
      keypoint_head_.emplace(builder, "keypoint", *config_.keypoint_pooler, backbone_);
    traits_ = {.class_count = box_head_.output_channels(),
               .keypoint_count = keypoint_head_ ? keypoint_head_->output_channels() : 0,
               .has_masks = mask_head_.has_value(),
               .head_memory_in_pixels =
                   estimate_roi_memory_in_pixels(config_, box_head_.output_channels()),
               .proposal_count = config_.rpn.inference.post_nms_top_n};
  }

  const Config& config() const override { return config_; }

  std::vector<Detections> operator()(const PreparedImages& images,
                                     const Request& request) const override {
    RcnnConfig config = apply_overrides(config_, request);
    config.rpn.inference.pre_nms_top_n *= request.proposal_multiplier;
    config.rpn.inference.post_nms_top_n *= request.proposal_multiplier;
    const DetectionBatch detections = detect(images, config).to(request.output_device);
    return finalize_detections(detections, images, request.compact_masks);
  }

 private:
  BoxBatch generate_proposals(const std::vector<ImageBatch>& features, const PreparedImages& images,
                              const RcnnConfig& config) const {
    const auto outputs = to_image_batches(rpn_head_({features.begin(), features.end()}));
    const auto deltas_begin = outputs.begin() + std::ssize(features);
    return select_proposals(gather_rpn_output({outputs.begin(), deltas_begin},
                                              {deltas_begin, outputs.end()}, images, config),
                            images, config, /*training=*/false);
  }

  DetectionBatch detect(const PreparedImages& images, const RcnnConfig& config) const {
    const std::vector<ImageBatch> features = to_image_batches(backbone_.run_on_images(images.job));
    const BoxBatch proposals = generate_proposals(features, images, config);
    const std::vector<at::Tensor> outputs = box_head_.predict(features, proposals);
    DetectionBatch result = select_detections(outputs[0], outputs[1], proposals, images, config);
    const BoxBatch boxes = result.box_batch();
    if (mask_head_) add_masks(result, mask_head_->predict(features, boxes)[0]);
    if (keypoint_head_) add_keypoints(result, keypoint_head_->predict(features, boxes)[0]);
    return result;
  }

  RcnnConfig config_;
  Program backbone_, rpn_head_;
  RoiHead box_head_;
  std::optional<RoiHead> mask_head_, keypoint_head_;
};

}  // namespace

std::unique_ptr<const Pipeline> make_rcnn_pipeline(const PipelineBuilder& builder) {
  return std::make_unique<RcnnPipeline>(builder);
}

}  // namespace nopad::detection
