#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/segments.h>

namespace nopad {

BoxBatch::BoxBatch(const at::Tensor& values, std::vector<int64_t> offsets)
    : SegmentBatch(values.to(box_dtype(values.scalar_type())), std::move(offsets)) {
  TORCH_CHECK_VALUE(values.dim() == 2 && values.size(1) == 4,
                    "BoxBatch: values must be [boxes, 4], got ", values.sizes());
  check_offsets("BoxBatch: offsets", this->offsets(), values.size(0));
}

BoxBatch BoxBatch::from_list(at::TensorList boxes) {
  std::vector<int64_t> counts;
  std::vector<at::Tensor> boxes_per_image;
  for (const at::Tensor& image_boxes : boxes) {
    const bool is_empty_1d = image_boxes.dim() == 1 && image_boxes.numel() == 0;
    TORCH_CHECK_VALUE(is_empty_1d || (image_boxes.dim() == 2 && image_boxes.size(1) == 4),
                      "boxes of image ", counts.size(), " must be [boxes, 4], got ",
                      image_boxes.sizes());
    TORCH_CHECK_VALUE(image_boxes.device() == boxes.front().device(), "boxes of image ",
                      counts.size(), " are on device ", image_boxes.device(),
                      " but those of image 0 are on ", boxes.front().device());
    counts.push_back(image_boxes.size(0));
    boxes_per_image.push_back(
        image_boxes.reshape({image_boxes.size(0), 4}).to(box_dtype(image_boxes.scalar_type())));
  }
  return {boxes_per_image.empty() ? at::empty({0, 4}, at::kFloat) : at::cat(boxes_per_image),
          counts_to_offsets(counts)};
}

BoxBatch BoxBatch::from_padded(const at::Tensor& padded, c10::IntArrayRef counts) {
  return from_list(unpad_segments("BoxBatch", "boxes", padded, counts));
}

BoxBatch BoxBatch::cat(c10::ArrayRef<BoxBatch> batches) { return from_list(unbind_all(batches)); }

BoxBatch BoxBatch::select(c10::IntArrayRef indices) const {
  return {select_segments(values(), offsets(), indices), select_offsets(offsets(), indices)};
}

BoxBatch BoxBatch::to(at::TensorOptions options, bool non_blocking) const {
  if (options.has_dtype()) options = options.dtype(box_dtype(options.dtype().toScalarType()));
  return with_values(values().to(options, non_blocking));
}

std::ostream& operator<<(std::ostream& out, const BoxBatch& batch) {
  return print_list(out << "BoxBatch(counts=", batch.counts())
         << ", dtype=" << c10::getDtypeNames(batch.values().scalar_type()).first
         << ", device=" << batch.values().device() << ')';
}

}  // namespace nopad
