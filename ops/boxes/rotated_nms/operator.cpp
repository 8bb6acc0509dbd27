#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/rotated_nms/kernels.h>
#include <nopad/ops/yolo.h>

namespace nopad {
namespace {

at::Tensor run_rotated_fast_nms(const at::Tensor& boxes, const at::Tensor& labels,
                                const at::Tensor& is_candidate, c10::SymIntArrayRef offsets,
                                double iou_threshold) {
  const char* op = "rotated_fast_nms";
  check_floating(op, "boxes", boxes);
  check_same_device(op, "labels", labels, "boxes", boxes);
  check_same_device(op, "candidates", is_candidate, "boxes", boxes);
  check_tensor_shape(op, "boxes", boxes, {kAnySize, 5});
  check_tensor_shape(op, "labels", labels, {boxes.sym_size(0)});
  check_tensor_shape(op, "candidates", is_candidate, {boxes.sym_size(0)});
  check_in_range(op, "iou_threshold", iou_threshold, 0, 1);
  at::Tensor keep = allocate_output(labels.sym_sizes(), boxes.options().dtype(at::kBool));
  if (keep.is_meta()) return keep;

  TensorWorkspace workspace(boxes.device());
  workspace.run(
      RotatedFastNms{workspace.get_data<float>(boxes), workspace.get_data<int64_t>(labels),
                     workspace.get_data<bool>(is_candidate),
                     workspace.upload_offsets("rotated_fast_nms: offsets", offsets, boxes),
                     std::ssize(offsets) - 1, boxes.size(0), iou_threshold, keep.data_ptr<bool>()});
  return keep;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "rotated_fast_nms(Tensor boxes, Tensor labels, Tensor candidates, "
                  "SymInt[] offsets, float iou_threshold) -> Tensor",
                  run_rotated_fast_nms);
}

}  // namespace

at::Tensor ops::rotated_fast_nms(const at::Tensor& boxes, const at::Tensor& labels,
                                 const at::Tensor& is_candidate, c10::IntArrayRef offsets,
                                 double iou_threshold) {
  return call_operator<&run_rotated_fast_nms>("nopad::rotated_fast_nms", boxes, labels,
                                              is_candidate, to_sym_ints(offsets), iou_threshold);
}

}  // namespace nopad
