#include <ATen/ops/tensor.h>

#include <ranges>

#include <nopad/detection/stages/result_fields.h>

namespace nopad::detection {

c10::ArrayRef<ResultField> get_result_fields() {
  using Values = std::vector<double>;
  static const std::vector<ResultField> fields{
      {"boxes", &Detections::boxes,
       [](const Detection& box) { return Values{box.x1, box.y1, box.x2, box.y2}; },
       /*json_key=*/"box"},
      {"labels", &Detections::labels,
       [](const Detection& detection) { return Values{static_cast<double>(detection.label)}; }},
      {"scores", &Detections::scores,
       [](const Detection& detection) { return Values{detection.score}; }},
      {"masks", &Detections::masks, [](const Detection&) { return Values(); }},
      {"box_masks", &Detections::box_masks,
       [](const Detection& detection) { return std::ranges::to<Values>(detection.box_mask); }},
      {"keypoints", &Detections::keypoints,
       [](const Detection& detection) {
         Values values;
         for (const Keypoint& point : detection.keypoints)
           values.insert(values.end(), {point.x, point.y, 1});
         return values;
       }},
      {"keypoints_scores", &Detections::keypoint_scores,
       [](const Detection& detection) {
         return std::ranges::to<Values>(
             std::views::transform(detection.keypoints, &Keypoint::score));
       }},
      {"rotated_boxes", &Detections::rotated_boxes,
       [](const Detection& detection) {
         const std::optional<RotatedBox>& box = detection.rotated_box;
         return box ? Values{box->x, box->y, box->width, box->height, box->angle} : Values();
       },
       /*json_key=*/"rotated_box"}};
  return fields;
}

std::vector<Detection> unpack_detections(const Detections& tensors) {
  const int64_t count = tensors.boxes.size(0);
  if (count == 0) return {};
  Detections host;
  for (const ResultField& field : get_result_fields()) {
    const at::Tensor& tensor = tensors.*field.tensor;
    if (!tensor.defined()) continue;
    TORCH_CHECK_VALUE(tensor.dim() > 0 && tensor.size(0) == count, "there are ", count,
                      " boxes, but ", field.key, " has shape ", tensor.sizes());
    const at::ScalarType dtype = field.tensor == &Detections::labels ? at::kLong : at::kFloat;
    host.*field.tensor = tensor.to(c10::kCPU, dtype).reshape({count, -1}).contiguous();
  }
  std::vector<Detection> detections(count);
  for (auto [index, detection] : std::views::enumerate(detections)) {
    const auto get_values = [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return c10::ArrayRef<float>();
      return c10::ArrayRef(tensor.const_data_ptr<float>() + index * tensor.size(1), tensor.size(1));
    };
    const c10::ArrayRef<float> box = get_values(host.boxes), points = get_values(host.keypoints);
    std::tie(detection.x1, detection.y1, detection.x2, detection.y2) =
        std::tie(box.at(0), box.at(1), box.at(2), box.at(3));
    if (host.scores.defined()) detection.score = get_values(host.scores).at(0);
    if (host.labels.defined()) detection.label = host.labels.accessor<const int64_t, 2>()[index][0];
    detection.box_mask = get_values(host.box_masks).vec();
    for (size_t i = 0; i < points.size() / 3; ++i) {
      const float score =
          host.keypoint_scores.defined() ? get_values(host.keypoint_scores).at(i) : 0;
      detection.keypoints.push_back({points[3 * i], points[3 * i + 1], score});
    }
    if (const c10::ArrayRef<float> values = get_values(host.rotated_boxes); !values.empty())
      detection.rotated_box =
          RotatedBox{values.at(0), values.at(1), values.at(2), values.at(3), values.at(4)};
    if (!tensors.prototype_masks.empty())
      detection.prototype_masks = {tensors.prototype_masks.at(index)};
  }
  return detections;
}

Detections pack_detections(const std::vector<Detection>& detections,
                           const Detections& shape_template, c10::Device device) {
  Detections result;
  for (const ResultField& field : get_result_fields()) {
    const at::Tensor& tensor = shape_template.*field.tensor;
    if (!tensor.defined()) continue;
    std::vector<double> values;
    for (const Detection& detection : detections) values.append_range(field.get_values(detection));
    std::vector<int64_t> shape = tensor.sizes().vec();
    shape[0] = std::ssize(detections);
    const at::ScalarType dtype = tensor.is_floating_point() ? at::kFloat : at::kLong;
    result.*field.tensor = at::tensor(values, at::kDouble).view(shape).to(dtype).to(device);
  }
  return result;
}

void visit_points(Detection& detection, c10::function_ref<void(float&, float&)> visit) {
  visit(detection.x1, detection.y1);
  visit(detection.x2, detection.y2);
  for (Keypoint& point : detection.keypoints) visit(point.x, point.y);
  if (detection.rotated_box) visit(detection.rotated_box->x, detection.rotated_box->y);
}

}  // namespace nopad::detection
