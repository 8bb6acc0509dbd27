// Convolution on a GPU, as one matmul or as one cuDNN call. See Note [Halo tiles].
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_convolution.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/conv_transpose2d.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>
#include <c10/util/env.h>

#include <nopad/ops/layers/conv/gpu.h>
#include <nopad/ops/layers/halo_tiles/tiling.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {
namespace {

bool is_tf32_flag_set(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
         at::Float32Precision::TF32;
}

/// Returns whether cuBLAS and cuDNN agree on TF32 for `dtype`. By default only cuDNN uses TF32.
bool matmul_precision_matches_conv(at::ScalarType dtype) {
  return dtype != at::kFloat || at::NoTF32Guard::should_disable_tf32() ||
         is_tf32_flag_set(at::Float32Op::CONV) == is_tf32_flag_set(at::Float32Op::MATMUL);
}

/// torch fuses a bias through cuBLASLt, which in torch 2.11 ignores at::NoTF32Guard.
bool may_fuse_bias(const at::Tensor& input) {
  return !input.is_cuda() || input.scalar_type() != at::kFloat ||
         !at::NoTF32Guard::should_disable_tf32() || !is_tf32_flag_set(at::Float32Op::MATMUL);
}

bool is_per_image_conv_requested() {
  const std::string mode = c10::utils::get_env("NOPAD_GPU_CONV").value_or("halo_tiles");
  TORCH_CHECK_VALUE(mode == "halo_tiles" || mode == "images",
                    "NOPAD_GPU_CONV must be halo_tiles or images, got ", mode);
  return mode == "images";
}

/// Applies autocast's cast early, so that the halo tiles are gathered in the 16-bit dtype.
at::Tensor cast_to_autocast_dtype(const at::Tensor& values) {
  const c10::DeviceType device = values.device().type();
  if (!at::autocast::is_autocast_enabled(device) || values.scalar_type() == at::kDouble)
    return values;
  return values.to(at::autocast::get_autocast_dtype(device));
}

}  // namespace

at::Tensor convolve_dense(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, const ops::ConvOptions& options,
                          std::optional<Size> output_padding) {
  const auto stride = to_int_array(options.stride), padding = to_int_array(options.padding),
             dilation = to_int_array(options.dilation),
             extra_padding = to_int_array(output_padding.value_or(Size{0, 0}));
  if (input.is_cuda() && at::NoTF32Guard::should_disable_tf32()) {
    const at::Context& context = at::globalContext();
    return at::_convolution(input, weight, bias, stride, padding, dilation,
                            output_padding.has_value(), extra_padding, options.groups,
                            context.benchmarkCuDNN(),
                            context.deterministicCuDNN() || context.deterministicAlgorithms(),
                            context.userEnabledCuDNN(), /*allow_tf32=*/false);
  }
  if (!output_padding)
    return at::conv2d(input, weight, bias, stride, padding, dilation, options.groups);
  return at::conv_transpose2d(input, weight, bias, stride, padding, extra_padding, options.groups,
                              dilation);
}

at::Tensor apply_linear(const at::Tensor& input, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias) {
  if (!bias || may_fuse_bias(input)) return at::linear(input, weight, bias);
  return at::linear(input, weight).add_(*bias);
}

bool is_cudnn_requested() {
  return is_per_image_conv_requested() || c10::utils::has_env("NOPAD_GPU_CONV");
}

ImageBatch convolve_per_image(const ImageBatch& input, const Layout& output_layout,
                              const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                              const ops::ConvOptions& options) {
  const at::Tensor filters = weight.contiguous(at::MemoryFormat::ChannelsLast);
  const auto convolve_image = [&](const at::Tensor& image, int64_t /*index*/) {
    return convolve_dense(image, filters, bias, options);
  };
  if (const std::optional<Size> size = find_common_size(input.layout())) {
    return from_dense(convolve_image(to_dense(input, *size), 0));
  }
  return {map_images(input, output_layout, weight.size(0), convolve_image), output_layout};
}

ImageBatch convolve_on_gpu(const ImageBatch& input, const Layout& output_layout,
                           const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                           const ops::ConvOptions& options, const ConvEpilogue& epilogue,
                           const GpuGemmOptions& gemm_options, at::Tensor output) {
  const bool use_bf16 = gemm_options.use_bf16;
  const ImageBatch cast_input = input.with_values(
      use_bf16 ? input.values().to(weight.dtype()) : cast_to_autocast_dtype(input.values()));
  const bool is_bias_only_epilogue =
      !epilogue.residual && epilogue.activation == Activation::kNone && !use_bf16;
  const auto apply_epilogue = [&](const at::Tensor& sums, const HaloTiling& tiling = {}) {
    if (output.defined()) {
      scatter_halo_tiles_into({output, output_layout}, sums, tiling, bias, epilogue);
      return ImageBatch(output, output_layout);
    }
    if (is_bias_only_epilogue && !bias && tiling.tile_count == 0)
      return ImageBatch(sums, output_layout);
    return scatter_halo_tiles(sums, output_layout, tiling, bias, epilogue, use_bf16);
  };

  if (is_pointwise(weight.sizes(), options) &&
      (gemm_options.is_linear ||
       matmul_precision_matches_conv(cast_input.values().scalar_type()))) {
    const at::Tensor &rows = cast_input.values(), matrix = weight.flatten(1);
    if (!is_bias_only_epilogue || !may_fuse_bias(rows) ||
        (output.defined() && !output.is_contiguous()))
      return apply_epilogue(at::linear(rows, matrix));
    const auto cast_bias = bias ? std::optional(bias->to(weight.dtype())) : std::nullopt;
    if (!output.defined()) return {at::linear(rows, matrix, cast_bias), output_layout};
    return {cast_bias ? at::addmm_out(output, *cast_bias, rows, matrix.t())
                      : at::mm_out(output, rows, matrix.t()),
            output_layout};
  }
  if (find_common_size(input.layout()) || is_per_image_conv_requested()) {
    return apply_epilogue(
        convolve_per_image(cast_input, output_layout, weight, {}, options).values());
  }
  const LayerTiling tiling(output_layout, make_conv_window(weight.sizes(), options));
  return apply_epilogue(
      convolve_dense(gather_halo_tiles(cast_input, tiling.input),
                     weight.contiguous(at::MemoryFormat::ChannelsLast),
                     /*bias=*/{},
                     {tiling.stride, /*padding=*/{0, 0}, options.dilation, options.groups}),
      tiling.output);
}

}  // namespace nopad
