#include <ranges>
#include <utility>

#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/roi/mask/split.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/yolo.h>

namespace nopad {
namespace {

/// `transforms` is [images, 5]: stride, scale_x, scale_y, offset_x, offset_y. The result is flat.
at::Tensor run_prototype_masks(const at::Tensor& prototypes, c10::SymIntArrayRef sizes,
                               const at::Tensor& coefficients, const at::Tensor& boxes,
                               const at::Tensor& original_boxes, c10::SymIntArrayRef offsets,
                               c10::ArrayRef<double> transforms, c10::SymIntArrayRef output_sizes,
                               int64_t mode_index, int64_t crop_mode_index) {
  const char* op = "prototype_masks";
  const auto check_operand = [&](const char* name, const at::Tensor& tensor, ShapePattern shape) {
    check_floating(op, name, tensor);
    check_same_device(op, name, tensor, "boxes", boxes);
    check_tensor_shape(op, name, tensor, shape);
  };
  check_boxes(op, "boxes", boxes);
  check_operand("prototypes", prototypes, {count_pixels(sizes), kAnySize});
  check_operand("coefficients", coefficients, {boxes.sym_size(0), prototypes.sym_size(1)});
  check_operand("original_boxes", original_boxes, {boxes.sym_size(0), 4});
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  const Layout output_layout = Layout::from_flat(to_concrete_ints(output_sizes));
  check_list_length(op, "output_sizes", output_sizes, 2 * layout.size());
  check_list_length(op, "transforms", transforms, 5 * layout.size());
  check_list_length(op, "offsets", offsets, layout.size() + 1);
  check_in_range(op, "mode", mode_index, 0, std::to_underlying(MaskOutput::kLogits));
  check_in_range(op, "crop", crop_mode_index, 0, std::to_underlying(MaskCrop::kCell));
  const auto mode = static_cast<MaskOutput>(mode_index);
  TORCH_CHECK_VALUE(mode != MaskOutput::kLogits || output_layout == layout, op,
                    ": for logits, output_sizes must equal sizes ", layout, ", got ",
                    output_layout);
  const c10::IntArrayRef box_offsets = to_concrete_ints(offsets);
  check_offsets("prototype_masks: offsets", box_offsets,
                boxes.sym_size(0).guard_int(__FILE__, __LINE__));
  std::vector<PrototypeImage> images;
  Dim2 max_prototype_size{0, 0};
  int64_t element_count = 0, max_output_height = 0;
  for (const auto& [i, size] : std::views::enumerate(layout.sizes())) {
    const Size output_size = output_layout.sizes()[i];
    const c10::ArrayRef<double> letterbox_params = transforms.slice(5 * i, 5);
    const PrototypeImage& image =
        images.emplace_back(layout.offsets()[i], element_count, to_dim2(size), to_dim2(output_size),
                            letterbox_params[0], letterbox_params[1], letterbox_params[2],
                            letterbox_params[3], letterbox_params[4]);
    TORCH_CHECK_VALUE(image.stride > 0 && image.scale_x > 0 && image.scale_y > 0, op,
                      ": the stride and scales of image ", i, " must be positive, got ",
                      letterbox_params);
    element_count += (box_offsets[i + 1] - box_offsets[i]) * output_size.pixels();
    max_prototype_size = {std::max(max_prototype_size.y, size.height),
                          std::max(max_prototype_size.x, size.width)};
    max_output_height = std::max(max_output_height, output_size.height);
  }
  if (mode == MaskOutput::kRowMax) element_count = box_offsets.back() * max_output_height;
  at::Tensor output = allocate_unpooled({element_count}, boxes.options().dtype(at::kFloat));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(boxes.device());
  workspace.run(
      AssembleMasks{workspace.upload(images), workspace.upload(box_offsets), layout.size(),
                    boxes.size(0), prototypes.size(1), max_prototype_size, max_output_height,
                    workspace.get_data<float>(prototypes), workspace.get_data<float>(coefficients),
                    workspace.get_boxes<float>(boxes), workspace.get_boxes<float>(original_boxes),
                    mode, static_cast<MaskCrop>(crop_mode_index), output.data_ptr<float>()});
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "prototype_masks(Tensor prototypes, SymInt[] sizes, Tensor coefficients, "
                  "Tensor boxes, Tensor original_boxes, SymInt[] offsets, float[] transforms, "
                  "SymInt[] output_sizes, int mode, int crop=0) -> Tensor",
                  run_prototype_masks);
}

at::Tensor assemble_masks(const ops::PrototypeMasks& masks, const at::Tensor& original_boxes,
                          c10::ArrayRef<double> letterbox_params, const Layout& output_sizes,
                          MaskOutput mode) {
  const Layout& layout = masks.prototypes.layout();
  std::vector<double> strides_and_transforms;
  for (const auto& [i, size] : std::views::enumerate(layout.sizes())) {
    strides_and_transforms.push_back(1.0 * masks.padded_sizes.sizes().at(i).width / size.width);
    strides_and_transforms.append_range(letterbox_params.slice(4 * i, 4));
  }
  return call_operator<&run_prototype_masks>(
      "nopad::prototype_masks", masks.prototypes.values(), to_sym_ints(layout.flat()),
      masks.coefficients, masks.boxes.values(), original_boxes, to_sym_ints(masks.boxes.offsets()),
      strides_and_transforms, to_sym_ints(output_sizes.flat()), static_cast<int64_t>(mode),
      static_cast<int64_t>(masks.crop));
}

}  // namespace

at::Tensor ops::PrototypeMasks::find_nonempty_masks(c10::ArrayRef<double> letterbox_params,
                                                    const Layout& output_sizes) const {
  const int64_t max_height = std::ranges::max(output_sizes.sizes(), {}, &Size::height).height;
  const at::Tensor row_maxima =
      assemble_masks(*this, boxes.values(), letterbox_params, output_sizes, MaskOutput::kRowMax);
  return row_maxima.view({coefficients.size(0), max_height}).gt(0).any(1);
}

std::vector<at::Tensor> ops::PrototypeMasks::compute_image_masks(
    c10::ArrayRef<double> letterbox_params, const Layout& output_sizes) const {
  return split_masks(
      assemble_masks(*this, boxes.values(), letterbox_params, output_sizes, MaskOutput::kImage),
      boxes, output_sizes);
}

std::vector<at::Tensor> ops::PrototypeMasks::compute_logits(
    c10::ArrayRef<double> letterbox_params) const {
  const Layout& layout = prototypes.layout();
  return split_masks(
      assemble_masks(*this, boxes.values(), letterbox_params, layout, MaskOutput::kLogits), boxes,
      layout);
}

at::Tensor ops::PrototypeMasks::compute_box_masks(c10::ArrayRef<double> letterbox_params,
                                                  const at::Tensor& original_boxes,
                                                  int64_t mask_size) const {
  const Layout output_sizes(std::vector(padded_sizes.size(), Size{mask_size, mask_size}));
  return assemble_masks(*this, original_boxes, letterbox_params, output_sizes, MaskOutput::kBox)
      .view({original_boxes.size(0), 1, mask_size, mask_size});
}

}  // namespace nopad
