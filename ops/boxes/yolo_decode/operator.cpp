#include <ranges>
#include <utility>

#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/yolo.h>

namespace nopad {
namespace {

/// `sizes` is [levels, images, 2]: feature map sizes. For P predictions, returns scores [P],
/// geometry [P, 8] (x1, y1, x2, y2, or a rotated box in 5 columns; then cell x, cell y, stride) and
/// indices [P, 2] (label, index in the head's outputs).
std::tuple<at::Tensor, at::Tensor, at::Tensor> run_decode_yolo_head(
    at::TensorList boxes, at::TensorList classes, at::TensorList objectness, at::TensorList angles,
    c10::SymIntArrayRef sizes, c10::ArrayRef<double> strides, c10::ArrayRef<double> anchors,
    int64_t encoding, double score_threshold, bool angle_uses_sigmoid) {
  const char* op = "decode_yolo_head";
  const int64_t level_count = std::ssize(boxes);
  TORCH_CHECK_VALUE(level_count > 0, op, ": boxes must have at least one level, got 0");
  const int64_t anchors_per_cell = std::max<int64_t>(std::ssize(anchors) / (2 * level_count), 1);
  const int64_t image_count = std::ssize(sizes) / (2 * level_count);
  check_list_length(op, "classes", classes, level_count);
  check_list_length(op, "strides", strides, level_count);
  check_list_length(op, "anchors", anchors, 2 * level_count * anchors_per_cell);
  check_list_length(op, "sizes", sizes, 2 * level_count * image_count);
  check_in_range(op, "encoding", encoding, 0, std::to_underlying(BoxEncoding::kOffsets));
  const bool uses_distance_bins = static_cast<BoxEncoding>(encoding) == BoxEncoding::kDistances;
  const c10::SymInt distance_bin_count =
      uses_distance_bins ? (boxes[0].sym_size(-1) / (4 * anchors_per_cell)).max(1) : 1;
  const c10::SymInt class_count = (classes[0].sym_size(-1) / anchors_per_cell).max(1);
  // Checks the shapes of `levels`, which may be empty, and converts the tensors to float32.
  const auto convert_levels = [&](const char* name, at::TensorList levels,
                                  const c10::SymInt& channels) {
    if (!levels.empty()) check_list_length(op, name, levels, level_count);
    std::vector<at::Tensor> converted;
    for (const auto& [level, level_boxes] : std::views::zip(levels, boxes)) {
      check_floating(op, name, level);
      check_same_device(op, name, level, "boxes", boxes[0]);
      check_tensor_shape(op, name, level, {level_boxes.sym_size(0), channels * anchors_per_cell});
      converted.push_back(to_contiguous<float>(level));
    }
    return converted;
  };
  const auto box_levels = convert_levels("boxes", boxes, distance_bin_count * 4);
  const auto class_levels = convert_levels("classes", classes, class_count);
  const auto objectness_levels = convert_levels("objectness", objectness, 1);
  const auto angle_levels = convert_levels("angles", angles, 1);
  const c10::SymInt prediction_count = count_pixels(sizes) * anchors_per_cell;
  const at::Tensor scores = allocate_output({prediction_count}, box_levels[0].options());
  const at::Tensor geometry =
      allocate_output({prediction_count, kGeometryColumns}, scores.options());
  const at::Tensor indices =
      allocate_output({prediction_count, 2}, scores.options().dtype(at::kLong));
  if (scores.is_meta()) return {scores, geometry, indices};

  Workspace workspace(scores.device());
  const float* anchor_sizes = workspace.upload(std::vector<float>(anchors.begin(), anchors.end()));
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  const std::vector<int64_t>& offsets = layout.offsets();
  for (int64_t level = 0; level < level_count; ++level) {
    const int64_t pixel_count = offsets[(level + 1) * image_count] - offsets[level * image_count];
    check_tensor_shape(op, "boxes", boxes[level], {pixel_count, kAnySize});
  }
  std::vector<HeadFeatureMap> features;
  for (int64_t image = 0, first_prediction = 0; image < image_count; ++image) {
    for (int64_t level = 0; level < level_count; ++level) {
      const int64_t feature_map_index = level * image_count + image;
      const auto get_data = [&](const std::vector<at::Tensor>& levels) -> const float* {
        if (levels.empty()) return nullptr;
        const int64_t first_pixel = offsets[feature_map_index] - offsets[level * image_count];
        return levels[level].const_data_ptr<float>() + first_pixel * levels[level].size(1);
      };
      features.push_back(
          {first_prediction, offsets[feature_map_index] * anchors_per_cell,
           layout.sizes()[feature_map_index].width, static_cast<float>(strides[level]),
           anchor_sizes + 2 * level * anchors_per_cell, get_data(box_levels),
           get_data(class_levels), get_data(objectness_levels), get_data(angle_levels)});
      first_prediction += layout.sizes()[feature_map_index].pixels() * anchors_per_cell;
    }
  }
  workspace.run(DecodeYoloHead{
      workspace.upload(features), std::ssize(features), scores.size(0), anchors_per_cell,
      class_count.expect_int(), distance_bin_count.expect_int(), static_cast<BoxEncoding>(encoding),
      static_cast<float>(score_threshold), angle_uses_sigmoid && !angles.empty(),
      scores.data_ptr<float>(), geometry.data_ptr<float>(), indices.data_ptr<int64_t>()});
  return {scores, geometry, indices};
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(
      library,
      "decode_yolo_head(Tensor[] boxes, Tensor[] classes, Tensor[] objectness, "
      "Tensor[] angles, SymInt[] sizes, float[] strides, float[] anchors, int encoding, "
      "float score_threshold, bool angle_uses_sigmoid) -> (Tensor, Tensor, Tensor)",
      run_decode_yolo_head);
}

}  // namespace

ops::DecodedPredictions ops::decode_yolo_head(const YoloHeadOutputs& head,
                                              const YoloDecodeOptions& options) {
  const auto get_values = [&](const char* name, const std::vector<ImageBatch>& levels) {
    std::vector<at::Tensor> values;
    for (const ImageBatch& level : levels) {
      const Layout& expected = head.boxes.at(values.size()).layout();
      TORCH_CHECK_VALUE(level.layout() == expected, "decode_yolo_head: ", name,
                        " must have the sizes of boxes, ", expected, ", got ", level.layout());
      values.push_back(level.values());
    }
    return values;
  };
  std::vector<int64_t> sizes;
  for (const ImageBatch& level : head.boxes) sizes.append_range(level.layout().flat());
  const auto [scores, geometry, indices] = call_operator<&run_decode_yolo_head>(
      "nopad::decode_yolo_head", get_values("boxes", head.boxes),
      get_values("classes", head.classes), get_values("objectness", head.objectness),
      get_values("angles", head.angles), to_sym_ints(sizes), options.strides, options.anchors,
      static_cast<int64_t>(options.encoding), options.score_threshold, options.angle_uses_sigmoid);
  const int64_t anchors_per_cell = std::ssize(options.anchors) / (2 * std::ssize(head.boxes));
  std::vector<int64_t> offsets(head.boxes[0].size() + 1);
  for (const ImageBatch& level : head.boxes) {
    for (size_t i = 0; i < offsets.size(); ++i)
      offsets[i] += level.layout().offsets().at(i) * anchors_per_cell;
  }
  return {.scores = scores,
          .labels = indices.select(1, 0),
          .boxes = geometry.slice(1, 0, head.angles.empty() ? 4 : 5),
          .grid_cells = geometry.slice(1, 5),
          .head_output_indices = indices.select(1, 1),
          .offsets = std::move(offsets),
          .sizes = std::move(sizes)};
}

}  // namespace nopad
