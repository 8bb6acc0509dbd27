#include <cmath>

#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/nms/kernels.h>
#include <nopad/ops/nms.h>

namespace nopad {
namespace {

/// Returns the largest T that does not exceed `value`. Comparing a T with the result is equivalent
/// to comparing it with `value` in double, as torchvision does.
template <typename T>
T round_threshold_down(double value) {
  const auto nearest = static_cast<T>(value);
  return nearest > value ? std::nextafter(nearest, T{0}) : nearest;
}

/// `keep_indices` is padded with -1 to the number of boxes, so its shape is data-independent.
std::tuple<at::Tensor, at::Tensor> run_nms(const at::Tensor& boxes, const at::Tensor& scores,
                                           c10::SymIntArrayRef offsets, double iou_threshold,
                                           const std::optional<at::Tensor>& groups,
                                           const std::optional<at::Tensor>& is_candidate,
                                           std::optional<int64_t> max_kept_per_image) {
  const auto check_per_box = [&](const char* name, const at::Tensor& tensor) {
    check_tensor_shape("nms", name, tensor, {boxes.sym_size(0)});
    check_same_device("nms", name, tensor, "boxes", boxes);
  };
  check_boxes("nms", "boxes", boxes);
  check_per_box("scores", scores);
  check_floating("nms", "scores", scores);
  if (groups) check_per_box("idxs", *groups);  // torchvision's name for `groups`
  if (is_candidate) check_per_box("candidates", *is_candidate);
  check_in_range("nms", "iou_threshold", iou_threshold, 0, 1);
  TORCH_CHECK_VALUE(!max_kept_per_image || *max_kept_per_image >= 0,
                    "nms: limit must be non-negative, got ", *max_kept_per_image);
  TORCH_CHECK_VALUE(!offsets.empty(), "nms: offsets must not be empty");
  const int64_t image_count = std::ssize(offsets) - 1;
  at::Tensor keep_indices = allocate_output({boxes.sym_size(0)}, boxes.options().dtype(at::kLong));
  at::Tensor kept_counts = keep_indices.new_empty({image_count});
  if (keep_indices.is_meta()) return {keep_indices, kept_counts};

  TensorWorkspace workspace(boxes.device());
  const int64_t box_count = boxes.size(0);
  const int64_t* device_offsets = workspace.upload_offsets("nms: offsets", offsets, boxes);
  if (box_count == 0) return {keep_indices, kept_counts.zero_()};
  std::optional<at::Tensor> group_ids = groups;
  // Some detectors store labels as floats, which are compared bitwise. Adding 0 turns -0 into +0.
  if (groups && groups->is_floating_point())
    group_ids = groups->to(at::kDouble).add(0).contiguous().view(at::kLong);
  dispatch_opmath_type(boxes.scalar_type(), [&]<typename T>(T) {
    dispatch_opmath_type(scores.scalar_type(), [&]<typename Score>(Score) {
      workspace.run(Nms<T, Score>{
          workspace.get_boxes<T>(boxes), workspace.get_data<Score>(scores),
          workspace.get_data<int64_t>(group_ids), workspace.get_data<bool>(is_candidate),
          device_offsets, image_count, box_count, round_threshold_down<T>(iou_threshold),
          max_kept_per_image.value_or(box_count), keep_indices.data_ptr<int64_t>(),
          kept_counts.data_ptr<int64_t>()});
    });
  });
  return {keep_indices, kept_counts};
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "nms(Tensor boxes, Tensor scores, SymInt[] offsets, float iou_threshold, "
                  "Tensor? groups=None, Tensor? candidates=None, int? limit=None) -> "
                  "(Tensor keep, Tensor counts)",
                  run_nms);
}

}  // namespace

ops::Selection ops::nms(const BoxBatch& boxes, const at::Tensor& scores, double iou_threshold,
                        const NmsOptions& options) {
  const auto [keep_indices, kept_counts] =
      call_operator<&run_nms>("nopad::nms", boxes.values(), scores, to_sym_ints(boxes.offsets()),
                              iou_threshold, options.groups, options.candidates, options.limit);
  const at::Tensor host_counts = kept_counts.cpu();
  std::vector<int64_t> offsets = counts_to_offsets(
      {host_counts.const_data_ptr<int64_t>(), static_cast<size_t>(host_counts.numel())});
  return {keep_indices.narrow(0, 0, offsets.back()), std::move(offsets)};
}

}  // namespace nopad
