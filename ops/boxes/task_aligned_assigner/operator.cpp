#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/boxes/task_aligned_assigner/kernels.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/yolo.h>

namespace nopad {
namespace {

std::vector<PredictionGrid> make_prediction_grids(const Layout& layout,
                                                  c10::ArrayRef<double> strides,
                                                  int64_t anchors_per_cell) {
  const int64_t image_count = layout.size() / std::ssize(strides);
  std::vector<PredictionGrid> grids;
  for (int64_t image = 0, first_prediction = 0; image < image_count; ++image) {
    for (int64_t level = 0; level < std::ssize(strides); ++level) {
      const int64_t feature_map_index = level * image_count + image;
      grids.push_back({first_prediction, layout.offsets()[feature_map_index] * anchors_per_cell,
                       to_dim2(layout.sizes()[feature_map_index]),
                       static_cast<float>(strides[level])});
      first_prediction += layout.sizes()[feature_map_index].pixels() * anchors_per_cell;
    }
  }
  return grids;
}

/// `sizes` is [levels, images, 2]: the height and width of each feature map.
std::tuple<at::Tensor, at::Tensor> run_assign_targets(
    const at::Tensor& boxes, const at::Tensor& logits, const std::optional<at::Tensor>& objectness,
    c10::SymIntArrayRef sizes, c10::ArrayRef<double> strides, int64_t anchors_per_cell,
    const at::Tensor& targets, const at::Tensor& labels, c10::SymIntArrayRef target_offsets,
    int64_t topk, bool use_center_sampling) {
  const char* op = "assign_targets";
  const int64_t image_count = std::ssize(target_offsets) - 1, level_count = std::ssize(strides);
  check_boxes(op, "boxes", boxes);
  check_boxes(op, "targets", targets);
  check_same_device(op, "logits", logits, "boxes", boxes);
  check_same_device(op, "targets", targets, "boxes", boxes);
  check_same_device(op, "labels", labels, "boxes", boxes);
  check_in_range(op, "the number of strides", level_count, 1, INT32_MAX);
  check_in_range(op, "anchor_count", anchors_per_cell, 1, INT32_MAX);
  check_in_range(op, "topk", topk, 1, INT32_MAX);
  check_list_length(op, "sizes", sizes, 2 * image_count * level_count);
  const c10::SymInt prediction_count = count_pixels(sizes) * anchors_per_cell;
  check_tensor_shape(op, "boxes", boxes, {prediction_count, 4});
  check_tensor_shape(op, "logits", logits, {prediction_count, kAnySize});
  TORCH_CHECK_VALUE(logits.sym_size(1) > 0, op, ": logits must have at least one class, got 0");
  check_tensor_shape(op, "labels", labels.flatten(), {targets.sym_size(0)});
  if (objectness) {
    check_same_device(op, "objectness", *objectness, "boxes", boxes);
    check_tensor_shape(op, "objectness", objectness->flatten(), {prediction_count});
  }
  const at::Tensor prediction_indices =
      allocate_output({targets.sym_size(0), topk}, boxes.options().dtype(at::kLong));
  const at::Tensor weights =
      allocate_output(prediction_indices.sym_sizes(), boxes.options().dtype(at::kFloat));
  if (prediction_indices.is_meta()) return {prediction_indices, weights};

  TensorWorkspace workspace(boxes.device());
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  workspace.run(AssignTargets{
      workspace.upload(make_prediction_grids(layout, strides, anchors_per_cell)),
      workspace.upload_offsets("assign_targets: target_offsets", target_offsets, targets),
      image_count, level_count, anchors_per_cell, logits.size(1), boxes.size(0), targets.size(0),
      topk, use_center_sampling, workspace.get_boxes<float>(boxes),
      workspace.get_boxes<float>(targets), workspace.get_data<int64_t>(labels),
      workspace.get_data<float>(logits), workspace.get_data<float>(objectness),
      StridedRows<int64_t>{prediction_indices.data_ptr<int64_t>(), topk},
      StridedRows<float>{weights.data_ptr<float>(), topk}});
  return {prediction_indices, weights};
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(
      library,
      "assign_targets(Tensor boxes, Tensor logits, Tensor? objectness, SymInt[] sizes, "
      "float[] strides, int anchor_count, Tensor targets, Tensor labels, "
      "SymInt[] target_offsets, int topk, bool use_center_sampling) -> (Tensor, Tensor)",
      run_assign_targets);
}

}  // namespace

ops::AssignedPositives ops::assign_targets(const DecodedPredictions& predictions,
                                           const at::Tensor& logits,
                                           const std::optional<at::Tensor>& objectness,
                                           const BoxBatch& targets, const at::Tensor& labels,
                                           const YoloDecodeOptions& options, int64_t topk) {
  const auto [prediction_indices, weights] = call_operator<&run_assign_targets>(
      "nopad::assign_targets", predictions.boxes, logits, objectness,
      to_sym_ints(predictions.sizes), options.strides,
      std::ssize(options.anchors) / (2 * std::ssize(options.strides)), targets.values(), labels,
      to_sym_ints(targets.offsets()), topk, options.encoding == BoxEncoding::kAnchors);
  return {prediction_indices, weights};
}

}  // namespace nopad
