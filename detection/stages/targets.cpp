#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cmath>
#include <ranges>

#include <nopad/detection/stages/targets.h>

namespace nopad::detection {
namespace {

/// Returns the reason why `box` is invalid, or null.
const char* find_box_error(c10::ArrayRef<double> box, Size image) {
  if (!std::ranges::all_of(box, [](double value) { return std::isfinite(value); }))
    return "is not finite";
  if (box[2] <= box[0]) return "has no width";
  if (box[3] <= box[1]) return "has no height";
  const bool overlaps_image = box[2] > 0 && box[3] > 0 &&
                              box[0] < static_cast<double>(image.width) &&
                              box[1] < static_cast<double>(image.height);
  return overlaps_image ? nullptr : "is outside the image";
}

void check_target_device(int64_t image, const char* name, const at::Tensor& tensor,
                         const BoxBatch& boxes) {
  TORCH_CHECK_VALUE(tensor.device() == boxes.values().device(), "targets[", image, "]: ", name,
                    " are on device ", tensor.device(), " but boxes are on ",
                    boxes.values().device());
}

at::Tensor concat_target_labels(at::TensorList labels, const BoxBatch& boxes) {
  std::vector<at::Tensor> per_image{boxes.values().new_empty({0}, at::kLong)};
  for (const auto [image, box_count] : std::views::enumerate(boxes.counts())) {
    const at::Tensor& tensor = labels[image];
    TORCH_CHECK_VALUE(tensor.dim() == 1 && tensor.size(0) == box_count, "targets[", image,
                      "]: labels must have one entry for each of the ", box_count, " boxes, got ",
                      tensor.sizes());
    if (box_count == 0) continue;
    TORCH_CHECK_TYPE(at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), "targets[",
                     image, "]: labels must have an integer dtype, got ", tensor.scalar_type());
    check_target_device(image, "labels", tensor, boxes);
    per_image.push_back(tensor.to(at::kLong));
  }
  return at::cat(per_image);
}

ops::TargetMasks prepare_target_masks(at::TensorList masks, at::TensorList mask_crops,
                                      const BoxBatch& boxes, const Layout& image_sizes) {
  if (!mask_crops.empty()) return {masks.vec(), at::cat(mask_crops), boxes.offsets()};
  std::vector<at::Tensor> per_image;
  for (const auto [image, box_count] : std::views::enumerate(boxes.counts())) {
    const Size size = image_sizes.sizes()[image];
    const std::vector<int64_t> shape{box_count, size.height, size.width};
    const at::Tensor& tensor = masks.at(image);
    if (box_count == 0 && tensor.numel() == 0) {
      per_image.push_back(boxes.values().new_empty(shape, at::kByte));
      continue;
    }
    TORCH_CHECK_VALUE(tensor.sizes() == shape, "targets[", image, "]: masks must be ",
                      c10::IntArrayRef(shape), " (boxes, image height, image width), got ",
                      tensor.sizes());
    check_target_device(image, "masks", tensor, boxes);
    per_image.push_back(tensor.scalar_type() == at::kBool ? tensor : tensor.to(at::kByte));
  }
  return {std::move(per_image)};
}

at::Tensor concat_target_keypoints(at::TensorList keypoints, const BoxBatch& boxes) {
  std::vector<at::Tensor> per_image;
  for (const auto [image, box_count] : std::views::enumerate(boxes.counts())) {
    const at::Tensor& tensor = keypoints.at(image);
    if (box_count == 0 && tensor.numel() == 0) continue;
    TORCH_CHECK_VALUE(tensor.dim() == 3 && tensor.size(0) == box_count &&
                          (tensor.size(2) == 2 || tensor.size(2) == 3),
                      "targets[", image, "]: keypoints must be [", box_count,
                      ", keypoints, 2 or 3], got ", tensor.sizes());
    TORCH_CHECK_VALUE(per_image.empty() || tensor.size(1) == per_image[0].size(1), "targets[",
                      image, "]: keypoints must be [", box_count, ", ", per_image[0].size(1),
                      ", 2 or 3] as in the preceding images, got ", tensor.sizes());
    check_target_device(image, "keypoints", tensor, boxes);
    const at::Tensor points = tensor.detach().to(boxes.values().scalar_type());
    per_image.push_back(tensor.size(2) == 3 ? points : at::constant_pad_nd(points, {0, 1}, 1));
  }
  return per_image.empty() ? boxes.values().new_empty({0, 0, 3}) : at::cat(per_image);
}

/// Validates every object, with one copy to the host, and returns the highest label.
int64_t validate_objects(const BoxBatch& boxes, const at::Tensor& labels,
                         const at::Tensor& keypoints, const Layout& image_sizes) {
  const at::Tensor is_invisible = keypoints.select(2, 2).le(0);
  const at::Tensor has_valid_keypoints =
      keypoints.isfinite().all(2).logical_or_(is_invisible).all(1, /*keepdim=*/true);
  const at::Tensor host_objects =
      at::cat({boxes.values().detach().to(at::kDouble), labels.unsqueeze(1), has_valid_keypoints},
              1)
          .cpu();
  const auto* record = host_objects.const_data_ptr<double>();  // box, label, has_valid_keypoints
  double max_label = 0;
  for (const auto [image, box_count] : std::views::enumerate(boxes.counts())) {
    const Size size = image_sizes.sizes()[image];
    for (int64_t index = 0; index < box_count; ++index, record += host_objects.size(1)) {
      const c10::ArrayRef<double> box(record, 4);
      const double label = record[4];
      const char* error = find_box_error(box, size);
      TORCH_CHECK_VALUE(error == nullptr, "targets[", image, "] (an image of ", size, "): box ",
                        index, ", ", box, ", ", error);
      TORCH_CHECK_VALUE(label >= 0 && label <= INT32_MAX, "targets[", image, "]: box ", index,
                        " has label ", label, ", which is not a class index from 0 to ", INT32_MAX);
      TORCH_CHECK_VALUE(record[5] != 0, "targets[", image, "]: box ", index,
                        " has a visible keypoint that is not finite");
      max_label = std::max(max_label, label);
    }
  }
  return static_cast<int64_t>(max_label);
}

}  // namespace

Targets prepare_targets(const std::vector<at::Tensor>& boxes, const std::vector<at::Tensor>& labels,
                        const std::vector<at::Tensor>& masks,
                        const std::vector<at::Tensor>& mask_crops,
                        const std::vector<at::Tensor>& keypoints, const PreparedImages& images,
                        bool has_masks, bool has_keypoints) {
  TORCH_CHECK_VALUE(std::ssize(boxes) == images.original.size() && labels.size() == boxes.size(),
                    "there are ", images.original.size(), " images but ", boxes.size(), " targets");
  const BoxBatch gt_boxes = BoxBatch::from_list(boxes);
  TORCH_CHECK_VALUE(boxes.empty() || gt_boxes.values().device() == images.options.device(),
                    "targets are on device ", gt_boxes.values().device(), " but images are on ",
                    images.options.device());
  const at::Tensor gt_labels = concat_target_labels(labels, gt_boxes);
  const at::Tensor gt_keypoints = has_keypoints
                                      ? concat_target_keypoints(keypoints, gt_boxes)
                                      : gt_boxes.values().new_empty({gt_labels.numel(), 0, 3});
  const int64_t max_label = validate_objects(gt_boxes, gt_labels, gt_keypoints, images.original);
  const at::Tensor scales = compute_scale_factors(gt_boxes.offsets(), images.original,
                                                  images.resized, gt_boxes.values().device());
  // The factor 1 leaves the visibility unchanged.
  const at::Tensor keypoint_scales = at::constant_pad_nd(scales.slice(1, 0, 2), {0, 1}, 1);
  return {gt_boxes.with_values(gt_boxes.values().detach().mul(scales)).to(images.options),
          gt_labels.to(images.options.device()), max_label,
          has_masks ? prepare_target_masks(masks, mask_crops, gt_boxes, images.original)
                    : ops::TargetMasks(),
          gt_keypoints.mul(keypoint_scales.unsqueeze(1))
              .to(box_dtype(images.options.dtype().toScalarType()))};
}

void check_labels(const Targets& targets, int64_t class_count) {
  TORCH_CHECK_VALUE(targets.max_label < class_count, "a target has label ", targets.max_label,
                    " but the model has ", class_count,
                    " classes, counted from 0 and including any background class");
}

}  // namespace nopad::detection
