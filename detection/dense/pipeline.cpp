// Inference of RetinaNet, FCOS and SSD. The head's outputs are named by torchvision's dict keys.
#include <nopad/detection/dense/postprocess.h>
#include <nopad/detection/pipeline.h>

namespace nopad::detection {
namespace {

class DensePipeline : public Pipeline {
 public:
  explicit DensePipeline(const PipelineBuilder& builder)
      : config_(builder.load_config<DenseConfig>()),
        backbone_(builder.load_backbone(config_)),
        head_(builder.load_program("head", backbone_.output_shapes())) {
    const std::vector<Shape> logits = filter_outputs(head_, head_.output_shapes(), "cls_logits");
    TORCH_CHECK_VALUE(logits.size() == config_.levels.size() && logits[0].type == Shape::kRagged,
                      "the head must return ragged cls_logits for each of the ",
                      config_.levels.size(), " levels, got ", logits.size(), " outputs");
    traits_.class_count = logits[0].channels() / std::ssize(config_.levels[0].anchors);
    traits_.can_predict_label_0 = !config_.is_ssd();
    traits_.head_memory_in_pixels =
        config_.topk_candidates * (config_.is_ssd() ? traits_.class_count : std::ssize(logits));
  }

  const Config& config() const override { return config_; }

  std::vector<Detections> operator()(const PreparedImages& images,
                                     const Request& request) const override {
    const std::vector<Value> values = head_(backbone_.run_on_images(images.job));
    const auto get_levels = [&](const char* name) {
      return to_image_batches(filter_outputs(head_, values, name));
    };
    const DenseOutput output =
        gather_dense_output(get_levels("cls_logits"), get_levels("bbox_regression"),
                            get_levels("bbox_ctrness"), images, config_);
    const DetectionBatch detections =
        select_dense_detections(output, images, apply_overrides(config_, request));
    return finalize_detections(detections.to(request.output_device), images, request.compact_masks);
  }

 private:
  DenseConfig config_;
  Program backbone_, head_;
};

}  // namespace

std::unique_ptr<const Pipeline> make_dense_pipeline(const PipelineBuilder& builder) {
  return std::make_unique<DensePipeline>(builder);
}

}  // namespace nopad::detection
