#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/pipeline.h>
#include <nopad/ops/roi/mask/kernels.h>
#include <nopad/ops/roi/mask/split.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

/// `mask_crops` (`windows` in the schema) is [masks, 5]: offset in `masks`, y, x, height, width.
at::Tensor run_crop_masks(at::TensorList masks, c10::SymIntArrayRef resized_sizes,
                          const at::Tensor& boxes, c10::SymIntArrayRef offsets,
                          const at::Tensor& matched_mask_indices, int64_t mask_size,
                          const std::optional<at::Tensor>& mask_crops,
                          c10::SymIntArrayRef mask_crop_offsets) {
  constexpr int64_t kMaxMaskSize = 1 << 15;
  const char* op = "crop_masks";
  const int64_t image_count = std::ssize(masks);
  const auto check_indices = [&](const char* name, const at::Tensor& tensor) {
    check_same_device(op, name, tensor, "boxes", boxes);
    TORCH_CHECK_VALUE(tensor.scalar_type() == at::kLong, op, ": ", name,
                      " must have dtype int64, got ", tensor.scalar_type());
  };
  check_boxes(op, "boxes", boxes);
  check_indices("matches", matched_mask_indices);
  check_tensor_shape(op, "matches", matched_mask_indices, {boxes.sym_size(0)});
  check_list_length(op, "resized", resized_sizes, 2 * image_count);
  check_list_length(op, "offsets", offsets, image_count + 1);
  check_in_range(op, "mask_size", mask_size, 1, kMaxMaskSize);
  for (const at::Tensor& tensor : masks) {
    check_same_device(op, "masks", tensor, "boxes", boxes);
    TORCH_CHECK_VALUE(tensor.scalar_type() == at::kByte || tensor.scalar_type() == at::kBool, op,
                      ": masks must have dtype uint8 or bool, got ", tensor.scalar_type());
    if (mask_crops) {
      check_tensor_shape(op, "masks with windows", tensor, {kAnySize});
    } else {
      TORCH_CHECK_VALUE(tensor.dim() == 3 && tensor.sym_size(1) > 0 && tensor.sym_size(2) > 0, op,
                        ": masks must be [masks, height > 0, width > 0], got ", tensor.sym_sizes());
    }
  }
  if (mask_crops) {
    check_indices("windows", *mask_crops);
    check_tensor_shape(op, "windows", *mask_crops, {kAnySize, 5});
    check_list_length(op, "window_offsets", mask_crop_offsets, image_count + 1);
  }
  at::Tensor output =
      allocate_output({boxes.sym_size(0), mask_size, mask_size}, get_opmath_options(boxes));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(boxes.device());
  const c10::IntArrayRef mask_offsets = to_concrete_ints(mask_crop_offsets);
  if (mask_crops) check_offsets("crop_masks: window_offsets", mask_offsets, mask_crops->size(0));
  const Layout layout = Layout::from_flat(to_concrete_ints(resized_sizes));
  std::vector<ImageTargetMasks> images;
  int64_t first_mask = 0;
  for (const auto& [i, tensor] : std::views::enumerate(masks)) {
    const Dim2 size = to_dim2(layout.sizes()[i]);
    const int64_t count = mask_crops ? mask_offsets[i + 1] - first_mask : tensor.size(0);
    images.push_back({workspace.get_data<uint8_t>(tensor.view(at::kByte)), tensor.numel(),
                      first_mask, count, mask_crops ? size : Dim2{tensor.size(1), tensor.size(2)},
                      size});
    first_mask += count;
  }
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    workspace.run(
        CropMasks<T>{workspace.upload(images),
                     reinterpret_cast<const MaskWindow*>(workspace.get_data<int64_t>(mask_crops)),
                     workspace.get_boxes<T>(boxes),
                     workspace.upload_offsets("crop_masks: offsets", offsets, boxes),
                     workspace.get_data<int64_t>(matched_mask_indices), image_count, boxes.size(0),
                     static_cast<int>(mask_size), output.data_ptr<T>()});
  });
  return output;
}

/// Returns the pasted masks of all images in one flat tensor.
at::Tensor run_paste_masks(const at::Tensor& masks, const at::Tensor& boxes,
                           c10::SymIntArrayRef offsets, c10::SymIntArrayRef sizes) {
  const char* op = "paste_masks";
  check_boxes(op, "boxes", boxes);
  check_floating(op, "masks", masks);
  check_same_device(op, "masks", masks, "boxes", boxes);
  check_tensor_shape(op, "masks", masks, {boxes.sym_size(0), 1, kAnySize, kAnySize});
  TORCH_CHECK_VALUE(masks.sym_size(2) > 0 && masks.sym_size(2) == masks.sym_size(3), op,
                    ": masks must be square with a positive size, got ", masks.sym_sizes());
  check_list_length(op, "sizes", sizes, 2 * (std::ssize(offsets) - 1));
  if (!masks.is_meta()) {
    check_offsets("paste_masks: offsets", to_concrete_ints(offsets), boxes.size(0));
    check_in_range(op, "the pixel count of the images",
                   Layout::from_flat(to_concrete_ints(sizes)).pixels(), 0,
                   INT64_MAX / std::max<int64_t>(boxes.size(0), 1));
  }
  c10::SymInt element_count = 0;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    element_count += (offsets[i + 1] - offsets[i]) * sizes[2 * i] * sizes[2 * i + 1];
  }
  at::Tensor output = allocate_unpooled({element_count}, get_opmath_options(boxes));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(boxes.device());
  const Layout layout = Layout::from_flat(to_concrete_ints(sizes));
  const c10::IntArrayRef box_offsets = to_concrete_ints(offsets);
  std::vector<PastedImage> images;
  int64_t chunk_count = 0, output_offset = 0;
  for (const auto& [i, size] : std::views::enumerate(layout.sizes())) {
    const int64_t box_count = box_offsets[i + 1] - box_offsets[i];
    images.push_back({box_offsets[i], chunk_count, output_offset, to_dim2(size)});
    chunk_count += box_count * size.height * ceil_div(size.width, kPasteChunkSize);
    output_offset += box_count * size.pixels();
  }
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    workspace.run(PasteMasks<T>{workspace.get_data<T>(masks), workspace.get_boxes<T>(boxes),
                                workspace.upload(images), layout.size(), chunk_count, masks.size(2),
                                output.data_ptr<T>()});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "crop_masks(Tensor[] masks, SymInt[] resized, Tensor boxes, SymInt[] offsets, "
                  "Tensor matches, int mask_size, Tensor? windows=None, "
                  "SymInt[] window_offsets=[]) -> Tensor",
                  run_crop_masks);
  define_operator(
      library,
      "paste_masks(Tensor masks, Tensor boxes, SymInt[] offsets, SymInt[] sizes) -> Tensor",
      run_paste_masks);
}

}  // namespace

at::Tensor ops::crop_masks(const TargetMasks& masks, const Layout& resized_sizes,
                           const BoxBatch& boxes, const at::Tensor& matched_mask_indices,
                           int64_t mask_size) {
  return call_operator<&run_crop_masks>(
      "nopad::crop_masks", masks.pixels, to_sym_ints(resized_sizes.flat()), boxes.values(),
      to_sym_ints(boxes.offsets()), matched_mask_indices, mask_size, masks.windows,
      to_sym_ints(masks.window_offsets));
}

std::vector<at::Tensor> ops::paste_masks(const at::Tensor& masks, const BoxBatch& boxes,
                                         const Layout& image_sizes) {
  const at::Tensor pasted = call_operator<&run_paste_masks>(
      "nopad::paste_masks", masks.detach(), boxes.values().detach(), to_sym_ints(boxes.offsets()),
      to_sym_ints(image_sizes.flat()));
  return split_masks(pasted, boxes, image_sizes);
}

}  // namespace nopad
