#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

#include <nopad/detection/dense/output.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad::detection {
namespace {

/// SSD's anchors ("default boxes") are stored as fractions of the image size. Their centers are
/// computed in float32, as in torchvision.
Anchors generate_default_boxes(c10::ArrayRef<ImageBatch> features, const PreparedImages& images,
                               const DenseConfig& config) {
  std::vector<double> boxes;
  std::vector<int64_t> level_offsets{0};
  for (int64_t image = 0; image < images.original.size(); ++image) {
    const Size padded_size = images.padded.sizes()[image];
    for (size_t level = 0; level < features.size(); ++level) {
      const Size feature_size = features[level].layout().sizes()[image];
      const auto compute_center = [&](int64_t index, int64_t Size::* axis) -> double {
        const std::vector<double>& steps = config.anchor_steps;
        const double cell_count =
            steps.empty() ? feature_size.*axis : padded_size.*axis / steps[level];
        return (static_cast<float>(index) + 0.5F) / static_cast<float>(cell_count);
      };
      for (int64_t cell = 0; cell < feature_size.pixels(); ++cell) {
        const double x = compute_center(cell % feature_size.width, &Size::width);
        const double y = compute_center(cell / feature_size.width, &Size::height);
        for (const auto& [left, top, right, bottom] : config.levels[level].anchors) {
          boxes.insert(boxes.end(),
                       {(x + left) * padded_size.width, (y + top) * padded_size.height,
                        (x + right) * padded_size.width, (y + bottom) * padded_size.height});
        }
      }
      level_offsets.push_back(std::ssize(boxes) / 4);
    }
  }
  const at::Tensor values = at::from_blob(boxes.data(), {level_offsets.back(), 4}, at::kDouble);
  return {{copy_to_device(values.to(box_dtype(images.options.dtype().toScalarType())),
                          images.options.device()),
           merge_level_offsets(level_offsets, features.size())},
          level_offsets};
}

}  // namespace

DenseOutput gather_dense_output(std::vector<ImageBatch> logits, std::vector<ImageBatch> deltas,
                                std::vector<ImageBatch> centerness, const PreparedImages& images,
                                const DenseConfig& config) {
  TORCH_CHECK_VALUE(!logits.empty(), "the head returned no cls_logits");
  const int64_t class_count =
      std::max<int64_t>(logits[0].channels() / std::ssize(config.levels[0].anchors), 1);
  check_head_outputs("the head's cls_logits", logits, class_count, logits, images, config);
  check_head_outputs("the head's bbox_regression", deltas, 4, logits, images, config);
  if (config.is_fcos())
    check_head_outputs("the head's bbox_ctrness", centerness, 1, logits, images, config);
  Anchors anchors = config.is_ssd() ? generate_default_boxes(logits, images, config)
                                    : generate_anchors(logits, images, config);
  return {std::move(logits), std::move(deltas), std::move(centerness), class_count,
          std::move(anchors)};
}

at::Tensor decode_fcos_boxes(const at::Tensor& distances, const at::Tensor& anchors) {
  const std::vector<at::Tensor> corners = anchors.chunk(2, 1);
  const at::Tensor centers = corners[0].add(corners[1]).mul(0.5);
  const at::Tensor sizes = corners[1].sub(corners[0]);
  return at::cat({centers.sub(distances.slice(1, 0, 2).mul(sizes)),
                  centers.add(distances.slice(1, 2).mul(sizes))},
                 1);
}

}  // namespace nopad::detection
