// The operator `sliding_window_into`, and WindowKernel, which calls it.
#include <ATen/ops/pad.h>

#include <utility>

#include <nopad/ops/layers/sliding_window/sliding_window.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

constexpr const char* kWindowOpName = "sliding_window_into";

void check_window_argument(const char* name, int64_t value, int64_t min, int64_t max) {
  TORCH_CHECK_VALUE(value >= min && value <= max, kWindowOpName, ": ", name, " must be from ", min,
                    " to ", max, ", got ", value);
}

/// Checks that `tensor` is a matrix of `sizes` with contiguous rows, on the device of `output`.
DeviceRows view_device_rows(const char* name, const at::Tensor& tensor, c10::IntArrayRef sizes,
                            const at::Tensor& output) {
  check_same_device(kWindowOpName, name, tensor, "output", output);
  TORCH_CHECK_VALUE(tensor.sizes() == sizes && (sizes[1] == 1 || tensor.stride(1) == 1),
                    kWindowOpName, ": ", name, " must be ", sizes, " with contiguous rows, got ",
                    tensor.sizes(), " with strides ", tensor.strides());
  constexpr std::array kDtypes{at::kFloat, at::kHalf, at::kBFloat16};  // as in DeviceRows::Dtype
  const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type());
  TORCH_CHECK_TYPE(dtype != kDtypes.end(), kWindowOpName, ": ", name,
                   " must be float32, float16 or bfloat16, got ", tensor.scalar_type());
  check_window_argument("a row count", sizes[0], 0, INT32_MAX);
  check_window_argument("a channel count", sizes[1], 1, INT32_MAX / 2);
  void* values = tensor.data_ptr();
  const uintptr_t row_bytes = sizes[0] == 1 ? 0 : tensor.stride(0) * tensor.element_size();
  return {values, tensor.stride(0), static_cast<DeviceRows::Dtype>(dtype - kDtypes.begin()),
          (reinterpret_cast<uintptr_t>(values) | row_bytes) % kGemmChunkBytes == 0};
}

/// `window` is the kernel size, stride, padding and dilation, each as a height and a width.
void set_window(SlidingWindow& args, c10::IntArrayRef window, const Layout& output) {
  TORCH_CHECK_VALUE(window.size() == 8, kWindowOpName, ": window must have 8 values, got ", window);
  constexpr int64_t kMaxValue = 1 << 14, kMaxCoordinate = 1 << 30;  // Kernels compute in 32 bits.
  const auto parse_pair = [&](const char* name, size_t index, int64_t min, int64_t max) {
    for (const int64_t value : window.slice(index, 2)) check_window_argument(name, value, min, max);
    return Int2{static_cast<int32_t>(window[index]), static_cast<int32_t>(window[index + 1])};
  };
  args.kernel = parse_pair("the kernel size", 0, 1,
                           args.op == WindowOp::kConv ? kMaxGemmKernelSize : kMaxValue);
  args.stride = parse_pair("the stride", 2, 1, kMaxValue);
  args.padding = parse_pair("the padding", 4, 0, kMaxValue);
  args.dilation = parse_pair("the dilation", 6, 1, kMaxValue);
  for (const auto [height, width] : output.sizes()) {
    check_window_argument("an output's side times the stride",
                          std::max(height, width) * std::max(args.stride.y, args.stride.x), 0,
                          kMaxCoordinate);
  }
}

/// Checks the channel counts that `args.op` requires, and sets its weight.
void set_weight(SlidingWindow& args, const OptionalTensor& weight, const at::Tensor& input) {
  const int64_t tap_count = int64_t{args.kernel.y} * args.kernel.x;
  const int64_t block_pixels = int64_t{args.stride.x} * args.stride.x;
  const int64_t input_count =
      args.input_channels * (args.op == WindowOp::kSpaceToDepth ? block_pixels : 1);
  const int64_t output_count =
      args.output_channels * (args.op == WindowOp::kDepthToSpace ? block_pixels : 1);
  TORCH_CHECK_VALUE(args.op == WindowOp::kConv || input_count == output_count, kWindowOpName,
                    ": an input of ", args.input_channels, " channels cannot give an output of ",
                    args.output_channels);
  TORCH_CHECK_VALUE(weight.has_value() == (args.op <= WindowOp::kDepthwiseConv), kWindowOpName,
                    ": a convolution must have a weight, and no other layer may");
  if (!weight) return;
  if (args.op == WindowOp::kDepthwiseConv) {
    args.weight = view_device_rows("weight", *weight, {tap_count, input_count}, input);
    return;
  }
  const int64_t element_bytes = input.element_size();
  const int64_t k_tile_count =
      ceil_div(tap_count * round_up(input_count * element_bytes, kGemmChunkBytes), kGemmRowBytes);
  args.weight = view_device_rows(
      "weight", *weight, {output_count, k_tile_count * kGemmRowBytes / element_bytes}, input);
  TORCH_CHECK_VALUE(args.weight.is_aligned && args.weight.dtype == args.input.dtype, kWindowOpName,
                    ": weight must be aligned to 16 bytes and have the input's dtype, ",
                    input.scalar_type(), ", got ", weight->scalar_type());
  args.k_tile_count = static_cast<int32_t>(k_tile_count);
}

std::vector<WindowImage> make_window_images(const Layout& output, const Layout& input,
                                            const Layout& residual) {
  std::vector<WindowImage> images;
  for (int64_t i = 0; i < output.size(); ++i) {
    const auto get_extent = [&](const Layout& layout) {
      const auto [height, width] = layout.sizes()[i];
      return ImageExtent{static_cast<int32_t>(layout.offsets()[i]), static_cast<int32_t>(height),
                         static_cast<int32_t>(width)};
    };
    images.push_back({get_extent(output), get_extent(input), get_extent(residual)});
  }
  return images;
}

void sliding_window_into(const at::Tensor& output, c10::IntArrayRef output_sizes,
                         const at::Tensor& input, c10::IntArrayRef input_sizes, int64_t op,
                         c10::IntArrayRef window, int64_t tile_index, const OptionalTensor& weight,
                         const OptionalTensor& bias, const OptionalTensor& residual,
                         c10::IntArrayRef residual_sizes, int64_t activation,
                         bool residual_after_activation) {
  if (output.is_meta()) return;
  check_window_argument("op", op, 0, std::to_underlying(WindowOp::kDepthToSpace));
  check_window_argument("tile_index", tile_index, 0, std::ssize(kGemmTiles) - 1);
  check_window_argument("activation", activation, 0, std::to_underlying(Activation::kGelu));
  const Layout output_layout = Layout::from_flat(output_sizes);
  const Layout input_layout = Layout::from_flat(input_sizes);
  const Layout residual_layout = residual ? Layout::from_flat(residual_sizes) : output_layout;
  TORCH_CHECK_VALUE(
      input_layout.size() == output_layout.size() && residual_layout.size() == output_layout.size(),
      kWindowOpName, ": input and residual must have the output's ", output_layout.size(),
      " images, got ", input_layout.size(), " and ", residual_layout.size());
  const int64_t channels = output.size(-1);

  SlidingWindow args{};
  args.op = static_cast<WindowOp>(op);
  args.tile_index = static_cast<int>(tile_index);
  args.activation = static_cast<Activation>(activation);
  args.residual_after_activation = residual_after_activation;
  args.output = view_device_rows("output", output, {output_layout.pixels(), channels}, output);
  args.input = view_device_rows("input", input, {input_layout.pixels(), input.size(-1)}, output);
  args.image_count = static_cast<int32_t>(output_layout.size());
  args.output_pixels = static_cast<int32_t>(output_layout.pixels());
  args.input_channels = static_cast<int32_t>(input.size(1));
  args.output_channels = static_cast<int32_t>(channels);
  set_window(args, window, output_layout);
  set_weight(args, weight, input);
  TORCH_CHECK_VALUE(weight || (!bias && !residual && args.activation == Activation::kNone),
                    kWindowOpName, ": only a convolution may have a bias, residual or activation");
  if (bias) args.bias = view_device_rows("bias[None]", bias->unsqueeze(0), {1, channels}, output);
  if (residual) {
    args.residual =
        view_device_rows("residual", *residual, {residual_layout.pixels(), channels}, output);
  }
  if (args.output_pixels == 0) return;

  Workspace workspace(output.device());
  if (window != c10::IntArrayRef{1, 1, 1, 1, 0, 0, 1, 1} || input_layout != output_layout ||
      residual_layout != output_layout)
    args.images =
        workspace.upload(make_window_images(output_layout, input_layout, residual_layout));
  workspace.run(args);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library,
                  "sliding_window_into(Tensor(a!) output, int[] output_sizes, Tensor input, "
                  "int[] input_sizes, int op, int[] window, int tile_index, Tensor? weight, "
                  "Tensor? bias, Tensor? residual, int[] residual_sizes, int activation, "
                  "bool residual_after_activation) -> ()",
                  sliding_window_into);
}

/// Returns [output channels, K], where K is in the order of kernel rows, columns and channels.
at::Tensor pack_gemm_filters(const at::Tensor& weight, int64_t element_bytes) {
  const auto pad_last_dim = [&](const at::Tensor& tensor, int64_t unit_bytes) {
    const int64_t length = tensor.size(-1);
    return at::pad(tensor, {0, round_up(length, unit_bytes / element_bytes) - length});
  };
  return pad_last_dim(pad_last_dim(weight.permute({0, 2, 3, 1}), kGemmChunkBytes).flatten(1),
                      kGemmRowBytes);
}

}  // namespace

GpuCapabilities query_gpu_capabilities(c10::Device device) {
  GpuCapabilities capabilities{};
  Workspace(device).run(QueryGpuCapabilities{&capabilities});
  return capabilities;
}

std::optional<WindowOp> WindowKernel::find_conv_op(c10::IntArrayRef weight_shape,
                                                   const ops::ConvOptions& options) {
  if (weight_shape[1] == 1 && weight_shape[0] == options.groups) return WindowOp::kDepthwiseConv;
  if (options.groups == 1 && std::max(weight_shape[2], weight_shape[3]) <= kMaxGemmKernelSize)
    return WindowOp::kConv;
  return {};
}

WindowKernel::WindowKernel(const at::Tensor& weight, const OptionalTensor& bias,
                           const ops::ConvOptions& options, const at::TensorOptions& input_options)
    : op_(find_conv_op(weight.sizes(), options).value_or(WindowOp::kConv)),
      window_(make_conv_window(weight.sizes(), options)),
      multiprocessor_count_(query_gpu_capabilities(input_options.device()).multiprocessor_count) {
  TORCH_INTERNAL_ASSERT(find_conv_op(weight.sizes(), options));
  const auto upload = [&](const at::Tensor& tensor, caffe2::TypeMeta dtype) {
    return tensor.contiguous().to(input_options.dtype(dtype), /*non_blocking=*/false,
                                  /*copy=*/true);
  };
  const auto float32 = caffe2::TypeMeta::Make<float>();
  const caffe2::TypeMeta dtype = input_options.dtype();
  weight_ = op_ == WindowOp::kConv
                ? upload(pack_gemm_filters(weight, static_cast<int64_t>(dtype.itemsize())), dtype)
                : upload(weight.flatten(1).t(), float32);
  if (bias) bias_ = upload(*bias, float32);
}

/// Selects the largest tile that the layer fills, and that leaves enough blocks for the GPU.
int WindowKernel::select_tile(int64_t pixel_count) const {
  if (op_ != WindowOp::kConv || !weight_) return 0;
  const int64_t channels = weight_->size(0);
  const auto fits = [&](const GemmTile& tile, int64_t min_blocks_per_multiprocessor) {
    return 2 * channels > tile.columns &&
           ceil_div(pixel_count, tile.rows) * ceil_div(channels, tile.columns) >=
               min_blocks_per_multiprocessor * multiprocessor_count_;
  };
  constexpr int64_t kMinLargeTileK = 512;
  if (weight_->size(1) >= kMinLargeTileK && fits(kGemmTiles[2], 4)) return 2;
  return fits(kGemmTiles[1], 1) ? 1 : 0;
}

void WindowKernel::run(const ImageBatch& input, const ImageBatch& output,
                       const ConvEpilogue& epilogue, std::optional<int> tile_index) const {
  const auto& [kernel, stride, padding, dilation, ceil_mode] = window_;
  const std::array window{kernel.height,  kernel.width,  stride.height,   stride.width,
                          padding.height, padding.width, dilation.height, dilation.width};
  const std::optional<ImageBatch>& residual = epilogue.residual;
  call_operator<&sliding_window_into>(
      "nopad::sliding_window_into", output.values(), output.layout().flat(),
      op_ == WindowOp::kConv && weight_ ? input.values().to(weight_->dtype()) : input.values(),
      input.layout().flat(), std::to_underlying(op_), window,
      tile_index.value_or(select_tile(output.layout().pixels())), weight_, bias_,
      residual ? OptionalTensor(residual->values()) : std::nullopt,
      residual ? residual->layout().flat() : std::vector<int64_t>(),
      std::to_underlying(epilogue.activation), epilogue.residual_after_activation);
}

}  // namespace nopad
