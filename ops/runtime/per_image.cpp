#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include <nopad/ops/runtime/device.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

int64_t compute_output_size(int64_t input_size, const ops::Window& window, int64_t Size::* axis) {
  const int64_t stride = window.stride.*axis;
  const int64_t padding = window.padding.*axis;
  const int64_t dilated_kernel_size = window.dilation.*axis * (window.kernel.*axis - 1) + 1;
  const int64_t last_window_start =
      input_size + 2 * padding - dilated_kernel_size + (window.ceil_mode ? stride - 1 : 0);
  if (last_window_start < 0) return 0;
  const int64_t step_count = last_window_start / stride;
  // In ceil mode, the last window must not start in the bottom or right padding.
  return window.ceil_mode && step_count * stride >= input_size + padding ? step_count
                                                                         : step_count + 1;
}

}  // namespace

at::Tensor map_images(const ImageBatch& input, const Layout& output_layout, int64_t output_channels,
                      c10::function_ref<at::Tensor(const at::Tensor&, int64_t)> layer) {
  if (input.size() == 0) return input.values().reshape({0, output_channels});
  const std::vector<at::Tensor> images = input.with_values(input.values().contiguous()).unbind();
  std::vector<at::Tensor> outputs;
  at::Tensor packed_output;
  for (int64_t i = 0; i < input.size(); ++i) {
    // `unsqueeze(0)` alone gives strides that ATen does not recognize as channels-last.
    const at::Tensor image = images[i].permute({1, 2, 0}).unsqueeze(0).permute({0, 3, 1, 2});
    at::Tensor pixels = layer(image, i).permute({0, 2, 3, 1}).flatten(0, 2);
    if (input.size() == 1) return pixels;
    if (!is_cpu_inference({pixels})) {
      outputs.push_back(std::move(pixels));
      continue;
    }
    // Copy and free each output now, so that the allocator reuses its memory for the next image.
    if (i == 0)
      packed_output = allocate_output({output_layout.pixels(), output_channels}, pixels.options());
    packed_output.slice(0, output_layout.offsets()[i], output_layout.offsets()[i + 1])
        .copy_(pixels);
  }
  return outputs.empty() ? packed_output : at::cat(outputs);
}

ImageBatch from_dense(const at::Tensor& images) {
  TORCH_CHECK_VALUE(images.dim() == 4, "from_dense: images must be [N, C, H, W], got ",
                    images.sizes());
  return {images.permute({0, 2, 3, 1}).flatten(0, 2),
          Layout(std::vector<Size>(images.size(0), {images.size(2), images.size(3)}))};
}

at::Tensor to_dense(const ImageBatch& images, Size size) {
  return images.values()
      .reshape({images.size(), size.height, size.width, images.channels()})
      .permute({0, 3, 1, 2});
}

std::optional<Size> find_common_size(const Layout& layout) {
  const std::vector<Size>& sizes = layout.sizes();
  if (sizes.empty() || std::ranges::count(sizes, sizes.front()) != layout.size()) return {};
  return sizes.front();
}

Layout infer_window_layout(const char* op, const Layout& input_layout, const ops::Window& window) {
  std::vector<int64_t> cache_key{window.ceil_mode ? 1 : 0};
  for (const auto& [name, size, min_value] : {std::tuple{"kernel_size", window.kernel, 1},
                                              {"stride", window.stride, 1},
                                              {"padding", window.padding, 0},
                                              {"dilation", window.dilation, 1}}) {
    TORCH_CHECK_VALUE(std::min(size.height, size.width) >= min_value &&
                          std::max(size.height, size.width) <= Layout::kMaxSide,
                      op, ": ", name, " must be in [", min_value, ", ", Layout::kMaxSide, "], got ",
                      size);
    cache_key.insert(cache_key.end(), {size.height, size.width});
  }
  return input_layout.derived(cache_key, [&] {
    std::vector<Size> sizes;
    for (const Size& size : input_layout.sizes()) {
      sizes.push_back({compute_output_size(size.height, window, &Size::height),
                       compute_output_size(size.width, window, &Size::width)});
      TORCH_CHECK_VALUE(sizes.back().pixels() > 0, op, ": image ", sizes.size() - 1, " of size ",
                        size, " is smaller than the ", window.kernel, " kernel");
    }
    return Layout(std::move(sizes));
  });
}

bool is_cpu_inference(std::initializer_list<at::Tensor> operands) {
  return std::ranges::none_of(operands, [](const at::Tensor& operand) {
    return operand.defined() &&
           (!operand.is_cpu() || at::isTensorSubclassLike(operand) ||
            at::autocast::is_autocast_enabled(at::kCPU) || operand._fw_grad(0).defined() ||
            (operand.requires_grad() && c10::GradMode::is_enabled()));
  });
}

bool use_cpu_kernels(const at::Tensor& tensor) {
  return tensor.is_cpu() && select_backend(tensor.device()) != Backend::kCuda &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble);
}

bool is_under_func_transform(std::initializer_list<at::Tensor> operands) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kFuncTransformKeys{Key::FuncTorchBatched, Key::FuncTorchGradWrapper,
                                                   Key::Batched};
  return std::ranges::any_of(operands, [&](const at::Tensor& operand) {
    return operand.defined() &&
           (operand.key_set().has_any(kFuncTransformKeys) || operand._fw_grad(0).defined());
  });
}

bool use_cuda_kernels(std::initializer_list<at::Tensor> operands) {
  const at::Tensor& input = *operands.begin();
  return !input.is_meta() && select_backend(input.device()) == Backend::kCuda &&
         input.is_floating_point() && input.sym_numel() > 0 && !is_under_func_transform(operands);
}

Size parse_size(const char* op, c10::IntArrayRef pair) {
  TORCH_CHECK_VALUE(pair.size() == 2, op, ": expected a height and a width, got ", pair);
  return {pair[0], pair[1]};
}

}  // namespace nopad
