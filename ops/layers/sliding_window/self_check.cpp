#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/full.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/silu.h>

#include <map>
#include <mutex>

#include <nopad/ops/layers/conv/gpu.h>
#include <nopad/ops/layers/sliding_window/self_check.h>
#include <nopad/ops/layers/sliding_window/sliding_window.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

/// Returns irregular multiples of 1/64 in [-0.5, 0.5), which every dtype holds exactly. It leaves
/// torch's random generator alone.
at::Tensor make_check_values(c10::IntArrayRef sizes) {
  const at::Tensor squares = at::arange(c10::multiply_integers(sizes), at::kDouble).square();
  return squares.mul(0.6180339887)
      .frac()
      .mul(64)
      .floor()
      .div(64)
      .sub(0.5)
      .view(sizes)
      .to(at::kFloat);
}

ImageBatch make_check_batch(const Layout& layout, int64_t channels,
                            const at::TensorOptions& options) {
  return {make_check_values({layout.pixels(), channels}).to(options), layout};
}

/// Runs `kernel` in the dtype of `input`, and compares the result with the float32 `expected`.
bool is_output_close(const WindowKernel& kernel, const ImageBatch& input,
                     const ImageBatch& expected, const ConvEpilogue& epilogue = {},
                     int tile_index = 0) {
  const at::Tensor actual = at::full(expected.values().sizes(), NAN, input.values().options());
  kernel.run(input, expected.with_values(actual), epilogue, tile_index);
  constexpr double kTolerance = 1.0 / 128;  // twice the rounding error of bfloat16
  return actual.cpu().to(at::kFloat).allclose(expected.values().cpu(), kTolerance, kTolerance);
}

bool conv_matches_cudnn(const Layout& layout, int64_t input_channels, int64_t output_channels,
                        int64_t groups, int tile_index, const at::TensorOptions& options) {
  const ops::ConvOptions conv_options{{2, 1}, {1, 1}, {1, 1}, groups};
  const at::Tensor weight = make_check_values({output_channels, input_channels / groups, 3, 3});
  const at::Tensor bias = make_check_values({output_channels});
  const Layout output_layout = infer_conv_layout(layout, weight.sizes(), conv_options);
  const ImageBatch input = make_check_batch(layout, input_channels, options);
  const ImageBatch residual = make_check_batch(output_layout, output_channels, options);
  const at::NoTF32Guard no_tf32;
  const ImageBatch sums =
      convolve_per_image(input.to(at::kFloat), output_layout, weight.to(options.device()),
                         bias.to(options.device()), conv_options);
  return is_output_close(WindowKernel(weight, bias, conv_options, options), input,
                         sums.with_values(at::silu(sums.values()).add(residual.values())),
                         {residual, Activation::kSilu, /*residual_after_activation=*/true},
                         tile_index);
}

/// Applies `op` with a window or a factor of 2 to a [C, H, W] `image`.
at::Tensor compute_expected_image(WindowOp op, const at::Tensor& image) {
  if (op == WindowOp::kMaxPool) return at::max_pool2d(image, 2, 2);
  if (op == WindowOp::kAveragePool) return at::avg_pool2d(image, 2, 2);
  if (op == WindowOp::kUpsample) return image.repeat_interleave(2, 1).repeat_interleave(2, 2);
  const int64_t height = image.size(1), width = image.size(2);
  if (op == WindowOp::kSpaceToDepth)
    return image.reshape({-1, height / 2, 2, width / 2, 2}).permute({2, 4, 0, 1, 3}).flatten(0, 2);
  return image.reshape({2, 2, -1, height, width})
      .permute({2, 3, 0, 4, 1})
      .reshape({-1, 2 * height, 2 * width});
}

}  // namespace

bool matches_torch(WindowOp op, c10::Device device, c10::ScalarType dtype) {
  const at::TensorOptions options = at::dtype(dtype).device(device);
  const Layout layout({{14, 12}, {2, 2}, {4, 18}});
  if (op == WindowOp::kConv) {
    // With 40 input channels, K is longer than every pipeline. With 3, the loads are unaligned.
    return conv_matches_cudnn(layout, 3, 20, 1, 0, options) &&
           std::ranges::all_of(std::views::iota(0, static_cast<int>(std::size(kGemmTiles))),
                               [&](int index) {
                                 const int channels = kGemmTiles[index].columns;
                                 return conv_matches_cudnn(layout, 40, channels, 1, index, options);
                               });
  }
  constexpr int64_t kChannels = 32;
  if (op == WindowOp::kDepthwiseConv)
    return conv_matches_cudnn(layout, kChannels, kChannels, kChannels, 0, options);
  const ImageBatch input = make_check_batch(layout, kChannels, options);
  std::vector<at::Tensor> expected;
  for (const at::Tensor& image : input.to(c10::Device(c10::kCPU)).to(at::kFloat).unbind())
    expected.push_back(compute_expected_image(op, image));
  return is_output_close(WindowKernel(op, {.kernel = {2, 2}, .stride = {2, 2}}), input,
                         ImageBatch::from_list(expected));
}

bool is_window_kernel_usable(WindowOp op, c10::Device device, c10::ScalarType dtype) {
  static std::mutex mutex;
  static std::map<std::tuple<WindowOp, c10::DeviceIndex, c10::ScalarType>, bool> results;
  const std::tuple key(op, device.index(), dtype);
  {
    const std::scoped_lock lock(mutex);
    if (results.contains(key)) return results.at(key);
  }
  bool is_usable = op != WindowOp::kConv || query_gpu_capabilities(device).has_implicit_gemm;
  if (is_usable && !matches_torch(op, device, dtype)) {
    constexpr std::array kNames{
        "convolution", "depthwise convolution", "max pooling",   "average pooling",
        "upsampling",  "space-to-depth",        "depth-to-space"};
    TORCH_WARN("nopad's CUDA kernel for ", kNames.at(std::to_underlying(op)), " in ",
               c10::getDtypeNames(dtype).first, " gives wrong results on ", device,
               ", so nopad uses cuDNN or its generic kernels for these layers, which are slower");
    is_usable = false;
  }
  const std::scoped_lock lock(mutex);
  return results[key] = is_usable;
}

}  // namespace nopad
