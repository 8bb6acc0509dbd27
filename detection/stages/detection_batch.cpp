#include <ATen/ops/cat.h>
#include <ATen/ops/pad.h>

#include <ranges>

#include <nopad/detection/stages/box_ops.h>
#include <nopad/detection/stages/detection_batch.h>
#include <nopad/detection/stages/result_fields.h>
#include <nopad/nested/segments.h>

namespace nopad::detection {
namespace {

/// Returns [K, 4]: the axis-aligned boxes that enclose `rotated_boxes` [K, 5].
at::Tensor compute_enclosing_boxes(const at::Tensor& rotated_boxes) {
  // In float32, ATen's rounding of cos and sin would depend on a box's position in the batch.
  const at::Tensor angles = rotated_boxes.slice(1, 4).to(at::kDouble);
  const at::Tensor sizes = rotated_boxes.slice(1, 2, 4).abs();
  const at::Tensor enclosing_sizes =
      sizes.mul(angles.cos().abs()).add(sizes.flip(1).mul(angles.sin().abs()));
  return convert_to_corners(rotated_boxes.slice(1, 0, 2), enclosing_sizes.to(at::kFloat));
}

}  // namespace

DetectionBatch::DetectionBatch(const Candidates& candidates, int64_t class_count)
    : Detections{candidates.boxes, candidates.labels, candidates.scores},
      offsets(candidates.offsets),
      class_count(class_count) {}

DetectionBatch DetectionBatch::to(c10::Device device) const {
  DetectionBatch result = *this;
  for (const ResultField& field : get_result_fields()) {
    if (at::Tensor& tensor = result.*field.tensor; tensor.defined()) tensor = tensor.to(device);
  }
  return result;
}

std::vector<Detections> DetectionBatch::unbind() const {
  const std::vector<int64_t> counts = offsets_to_counts(offsets);
  std::vector<Detections> per_image(counts.size());
  for (const ResultField& field : get_result_fields()) {
    const at::Tensor& tensor = this->*field.tensor;
    if (!tensor.defined()) continue;
    for (auto [detections, slice] : std::views::zip(per_image, tensor.split_with_sizes(counts)))
      detections.*field.tensor = slice;
  }
  return per_image;
}

DetectionBatch rescale_to_original(DetectionBatch detections, const PreparedImages& images,
                                   const std::optional<Letterbox>& letterbox) {
  const std::vector<int64_t>& offsets = detections.offsets;
  const at::TensorOptions options = at::dtype(at::kFloat).device(detections.boxes.device());
  const at::Tensor scales_and_offsets =
      letterbox ? broadcast_to_boxes(letterbox->scales_and_offsets, 4, offsets, options)
                : compute_scale_factors(offsets, images.resized, images.original, options.device());
  const at::Tensor scales = scales_and_offsets.slice(1, 0, 2).unsqueeze(1);
  at::Tensor image_sizes;
  if (letterbox && letterbox->clips_to_image)
    image_sizes = broadcast_image_sizes(images.original, offsets, options);
  const auto rescale_points = [&](const at::Tensor& points) {  // [K, points, 2]
    if (!letterbox) return points.mul(scales);
    const at::Tensor result = points.sub(scales_and_offsets.slice(1, 2).unsqueeze(1)).div(scales);
    return image_sizes.defined() ? result.clamp_min(0).minimum(image_sizes) : result;
  };

  if (at::Tensor& rotated = detections.rotated_boxes; rotated.defined()) {
    const at::Tensor centers = rescale_points(rotated.slice(1, 0, 2).unsqueeze(1)).squeeze(1);
    const at::Tensor sizes = rotated.slice(1, 2, 4).div(scales.squeeze(1));
    rotated = at::cat({centers, sizes, rotated.slice(1, 4)}, 1);
    detections.boxes = compute_enclosing_boxes(rotated);
  } else {
    detections.boxes = rescale_points(detections.boxes.unflatten(1, {2, 2})).flatten(1);
  }
  // The third value of a keypoint is its visibility, which is always 1.
  if (at::Tensor& keypoints = detections.keypoints; keypoints.defined())
    keypoints = at::pad(rescale_points(keypoints.slice(2, 0, 2)), {0, 1}, "constant", 1);
  return detections;
}

std::vector<Detections> finalize_detections(const DetectionBatch& detections,
                                            const PreparedImages& images, bool compact_masks) {
  DetectionBatch rescaled = rescale_to_original(detections, images);
  std::vector<at::Tensor> masks;
  if (rescaled.box_masks.defined() && !compact_masks) {
    masks = ops::paste_masks(std::exchange(rescaled.box_masks, {}), rescaled.box_batch(),
                             images.original);
  }
  std::vector<Detections> results = rescaled.unbind();
  for (auto [result, image_masks] : std::views::zip(results, masks)) result.masks = image_masks;
  return results;
}

}  // namespace nopad::detection
