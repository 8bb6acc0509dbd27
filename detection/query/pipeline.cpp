// Inference of DETR-style detectors. The graph "network" returns each query's logits and box.
#include <nopad/detection/pipeline.h>
#include <nopad/detection/query/postprocess.h>

namespace nopad::detection {
namespace {

class QueryPipeline : public Pipeline {
 public:
  explicit QueryPipeline(const PipelineBuilder& builder)
      : config_(builder.load_config<QueryConfig>()),
        network_(builder.load_image_program("network", config_.transform)) {
    const std::vector<Shape>& outputs = network_.output_shapes();
    TORCH_CHECK_VALUE(
        outputs.size() == 2 && outputs[0].type == Shape::kRagged &&
            outputs[1] == Shape::make_nchw(Shape::kRagged, 4, outputs[0].spatial_size()),
        "the network must return 2 outputs: the logits and the 4 box values of each query");
    constexpr int64_t kPixelsPerQuery = 64;  // a query needs about the memory of this many pixels
    traits_ = {.class_count = config_.count_classes(outputs[0].channels()),
               .has_background = false,
               .can_predict_label_0 = true,
               .head_memory_in_pixels = kPixelsPerQuery * outputs[0].spatial_size().pixels()};
  }

  const Config& config() const override { return config_; }

  std::vector<Detections> operator()(const PreparedImages& images,
                                     const Request& request) const override {
    const std::vector<ImageBatch> outputs = to_image_batches(network_.run_on_images(images.job));
    const DetectionBatch detections =
        select_query_detections(outputs[0], outputs[1], images, apply_overrides(config_, request));
    return finalize_detections(detections.to(request.output_device), images, request.compact_masks);
  }

 private:
  QueryConfig config_;
  Program network_;
};

}  // namespace

std::unique_ptr<const Pipeline> make_query_pipeline(const PipelineBuilder& builder) {
  return std::make_unique<QueryPipeline>(builder);
}

}  // namespace nopad::detection
