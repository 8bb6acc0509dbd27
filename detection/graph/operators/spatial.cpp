// Pooling, padding and interpolation. A Value with a `layout` is ragged: its images differ in size.
#include <ATen/ops/_upsample_nearest_exact2d.h>
#include <ATen/ops/adaptive_avg_pool2d.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/upsample_bicubic2d.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <cmath>

#include <nopad/detection/graph/operators/spatial.h>
#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/scalar.h>
#include <nopad/ops/runtime/strided_copy.h>

namespace nopad::detection {

ops::Window parse_sliding_window(const Node& node, Size kernel_size) {
  return {kernel_size, node.get("stride", Size{1, 1}), node.get("padding", Size{0, 0}),
          node.get("dilation", Size{1, 1}), node.get("ceil_mode", false)};
}

void check_sliding_window_limits(const ops::Window& params) {
  check_size_range("kernel_size", params.kernel, 1, kMaxKernelSize);
  check_size_range("stride", params.stride, 1, kMaxKernelSize);
  check_size_range("dilation", params.dilation, 1, kMaxKernelSize);
  for (const auto axis : kSpatialAxes)
    check_range("padding", params.padding.*axis, 0, kMaxKernelSize * params.dilation.*axis);
}

Shape make_nchw_shape_like(const Shape& input, int64_t channels, Size size) {
  return {input.type, {input.sizes[0], channels, size.height, size.width}};
}

Shape infer_sliding_window_output_shape(const Shape& input, int64_t channels,
                                        const ops::Window& params) {
  check_sliding_window_limits(params);
  const Layout output_layout =
      infer_window_layout("shape inference", Layout({input.spatial_size()}), params);
  return make_nchw_shape_like(input, channels, output_layout.sizes()[0]);
}

Layout map_image_sizes(const Layout& layout, OutputSizeFunction output_size) {
  return Layout(layout.sizes() | std::views::transform(output_size) |
                std::ranges::to<std::vector>());
}

Layout scale_layout(const Layout& layout, int64_t factor) {
  return map_image_sizes(
      layout, [&](Size size) { return Size{size.height * factor, size.width * factor}; });
}

at::Tensor view_as_blocks(const at::Tensor& image, int64_t block_size) {
  return image.unflatten(2, {-1, block_size})
      .unflatten(1, {-1, block_size})
      .permute({1, 2, 4, 3, 0});
}

Value apply_nchw_function(const Value& input, int64_t output_channels,
                          OutputSizeFunction output_size,
                          c10::function_ref<at::Tensor(const at::Tensor&)> function) {
  if (!input.layout) return function(input.tensor);
  const Layout layout = map_image_sizes(*input.layout, output_size);
  return ImageBatch(map_images(input.to_image_batch(), layout, output_channels,
                               [&](const at::Tensor& image, int64_t) { return function(image); }),
                    layout);
}

ops::Window parse_pool_params(const Node& node) {
  return parse_sliding_window(node, node.get<Size>("kernel_size"));
}

PadSizes compute_pad_sizes(const Node& node, Size size) {
  if (node.op == "pad") return node.get<PadSizes>("pad");
  const ops::Window params = parse_pool_params(node);
  const auto compute_total_padding = [&](int64_t Size::* axis) {
    const int64_t last_kernel_start =
        (ceil_div(size.*axis, params.stride.*axis) - 1) * params.stride.*axis;
    const int64_t last_kernel_end =
        last_kernel_start + (params.kernel.*axis - 1) * params.dilation.*axis + 1;
    return std::max<int64_t>(last_kernel_end - size.*axis, 0);
  };
  const int64_t total_x = compute_total_padding(&Size::width),
                total_y = compute_total_padding(&Size::height);
  return {total_x / 2, total_x - total_x / 2, total_y / 2, total_y - total_y / 2};
}

Size compute_size_after_pad(const Node& node, Size size) {
  const auto [left, right, top, bottom] = compute_pad_sizes(node, size);
  return {size.height + top + bottom, size.width + left + right};
}

Layout compute_layout_after_pad(const Node& node, const Layout& layout) {
  return map_image_sizes(layout, [&](Size size) { return compute_size_after_pad(node, size); });
}

std::optional<double> parse_pad_fill_value(const Node& node) {
  if (node.get<std::string>("mode", "constant") != "constant") return {};
  // The attribute "is_lowest" means -infinity, for max pooling.
  return node.get("is_lowest", false) ? -HUGE_VAL : node.get("value", 0.0);
}

namespace {

constexpr int64_t kMaxFixedOutputSize = 1 << 13;

/// Resampler pads, pools or resizes all images of a ragged batch with one kernel launch.
bool use_cuda_resampler(const Value& input) {
  return input.layout && use_cuda_kernels({input.tensor});
}

Shape infer_pool_shape(const Node& node, Shapes inputs) {
  check_rank("input", inputs[0], 4);
  return infer_sliding_window_output_shape(inputs[0], inputs[0].channels(),
                                           parse_pool_params(node));
}

Kernel make_max_pool_kernel(const Node& node) {
  return [params = parse_pool_params(node)](Values inputs) {
    return inputs[0].with_image_batch(ops::max_pool2d(inputs[0].to_image_batch(), params));
  };
}

Kernel make_avg_pool_kernel(const Node& node) {
  return [params = parse_pool_params(node), count_include_pad = node.get("count_include_pad", true),
          divisor = node.get_optional<int64_t>("divisor_override")](Values inputs) {
    return inputs[0].with_image_batch(
        ops::avg_pool2d(inputs[0].to_image_batch(), params, count_include_pad, divisor));
  };
}

/// All images have the same output size, so a ragged input produces a dense output.
Shape infer_adaptive_avg_pool_shape(const Node& node, Shapes inputs) {
  check_rank("input", inputs[0], 4);
  const Size size = node.get<Size>("output_size");
  check_size_range("output_size", size, 1, kMaxFixedOutputSize);
  Shape output = make_nchw_shape_like(inputs[0], inputs[0].channels(), size);
  output.type = std::min(output.type, Shape::kDense);
  return output;
}

Kernel make_adaptive_avg_pool_kernel(const Node& node) {
  return [size = node.get<Size>("output_size")](Values inputs) -> Value {
    const Value& input = inputs[0];
    if (use_cuda_resampler(input)) {
      const Layout output_layout(std::vector(input.layout->size(), size));
      return to_dense(Resampler::adaptive_average(*input.layout, output_layout)(input.tensor),
                      size);
    }
    const Value output = apply_nchw_function(
        input, input.tensor.size(1), [&](Size) { return size; },
        [&](const at::Tensor& images) {
          return at::adaptive_avg_pool2d(images, to_int_array(size));
        });
    return output.layout ? to_dense(output.to_image_batch(), size) : output.tensor;
  };
}

Shape infer_pad_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  check_rank("input", input, 4);
  if (node.op == "pad") {
    for (const int64_t size : node.get<PadSizes>("pad"))
      check_range("pad", size, -kMaxKernelSize, kMaxKernelSize);
  } else {
    check_sliding_window_limits(parse_pool_params(node));
  }
  return make_nchw_shape_like(input, input.channels(),
                              compute_size_after_pad(node, input.spatial_size()));
}

ImageBatch pad_with_resampler(const Node& node, const ImageBatch& input, const std::string& mode,
                              double fill_value) {
  const Layout& layout = input.layout();
  std::vector<Size> top_left_pads;
  for (const Size& size : layout.sizes()) {
    const auto [left, right, top, bottom] = compute_pad_sizes(node, size);
    top_left_pads.push_back({top, left});
  }
  const Resampler pad =
      Resampler::padding(layout, compute_layout_after_pad(node, layout), mode, top_left_pads);
  ImageBatch output = pad(input.values());
  if (fill_value == 0) return output;
  const at::Tensor is_padding = pad(input.values().new_ones({layout.pixels(), 1})).values().eq(0);
  return output.with_values(output.values().masked_fill(is_padding, fill_value));
}

/// Writes each output element exactly once.
ImageBatch pad_constant_on_cpu(const Node& node, const ImageBatch& input, double fill_value) {
  const Layout layout = compute_layout_after_pad(node, input.layout());
  const ImageBatch output(
      allocate_output({layout.pixels(), input.channels()}, input.values().options()), layout);
  for (const auto& [i, size] : std::views::enumerate(input.layout().sizes())) {
    const auto [left, right, top, bottom] = compute_pad_sizes(node, size);
    at::Tensor interior = output[i];
    for (const auto& [dim, before, after] :
         {std::tuple(1, top, bottom), std::tuple(2, left, right)}) {
      const int64_t end = interior.size(dim) - after;
      interior.slice(dim, 0, before).fill_(fill_value);
      interior.slice(dim, end).fill_(fill_value);
      interior = interior.slice(dim, before, end);
    }
    interior.copy_(input[i]);
  }
  return output;
}

/// Returns whether circular or reflection padding exceeds an image's size, which ATen rejects.
/// Resampler supports such circular padding, and names the image in its error for reflection.
bool is_pad_too_large_for_aten(const Node& node, std::string_view mode, const Value& input) {
  if (mode != "reflect" && mode != "circular") return false;
  const Layout layout = input.to_image_batch().layout();
  return std::ranges::any_of(layout.sizes(), [&](Size size) {
    const auto [left, right, top, bottom] = compute_pad_sizes(node, size);
    const int64_t pad_minus_size =
        std::max(std::max(left, right) - size.width, std::max(top, bottom) - size.height);
    return mode == "reflect" ? pad_minus_size >= 0 : pad_minus_size > 0;
  });
}

Kernel make_pad_kernel(const Node& node) {
  const auto mode = node.get<std::string>("mode", "constant");
  const std::optional<double> fill_value = parse_pad_fill_value(node);
  const bool has_negative_pad = node.op == "pad" && std::ranges::min(node.get<PadSizes>("pad")) < 0;
  return [=](Values inputs) -> Value {
    const Value& input = inputs[0];
    if (use_cuda_resampler(input) || is_pad_too_large_for_aten(node, mode, input)) {
      return input.with_image_batch(
          pad_with_resampler(node, input.to_image_batch(), mode, fill_value.value_or(0)));
    }
    if (fill_value && !has_negative_pad && input.layout && is_cpu_inference({input.tensor}))
      return pad_constant_on_cpu(node, input.to_image_batch(), *fill_value);
    return apply_nchw_function(
        input, input.tensor.size(1), [&](Size size) { return compute_size_after_pad(node, size); },
        [&](const at::Tensor& images) {
          const PadSizes pad = compute_pad_sizes(node, {images.size(2), images.size(3)});
          return at::pad(images, pad, mode, fill_value);
        });
  };
}

ImageBatch upsample_nearest_2x_on_cpu(const Value& input) {
  const ImageBatch source(make_channels_contiguous(input.tensor), input.ragged_layout());
  const Layout layout = scale_layout(source.layout(), 2);
  const ImageBatch output(
      allocate_output({layout.pixels(), source.channels()}, input.tensor.options()), layout);
  for (int64_t i = 0; i < source.size(); ++i) {
    const at::Tensor blocks = view_as_blocks(output[i], 2);
    copy_strided(blocks, view_as_blocks(source[i], 1).expand_as(blocks));
  }
  return output;
}

/// Resizes to the image sizes of the optional second input, to a fixed `size`, or by a
/// `scale_factor`. `mode` is a mode of F.interpolate, or "onnx_" plus a mode of ONNX's Resize.
class Interpolate {
 public:
  explicit Interpolate(const Node& node)
      : mode_(node.get<std::string>("mode")),
        align_corners_(node.get("align_corners", false)),
        recompute_scale_factor_(node.get("recompute_scale_factor", false)) {
    if (constexpr std::string_view kPrefix = "onnx_"; mode_.starts_with(kPrefix)) {
      onnx_options_.emplace(mode_.substr(kPrefix.size()), node.get<std::string>("coordinates"),
                            node.get<std::string>("rounding"),
                            node.get<double>("cubic_coefficient"));
    }
    TORCH_CHECK_VALUE(onnx_options_ || mode_ == "nearest" || mode_ == "nearest-exact" ||
                          mode_ == "bilinear" || mode_ == "bicubic",
                      "mode must be nearest, nearest-exact, bilinear or bicubic, got ", mode_);
    if (node.input(1) != kNoValue) return;
    fixed_output_size_ = node.get_optional<Size>("size");
    if (!fixed_output_size_) scale_factors_ = node.get<std::array<double, 2>>("scale_factor");
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    const Shape &input = inputs[0], &size_reference = inputs[1];
    check_rank("input", input, 4);
    const Interpolate op(node);
    if (op.fixed_output_size_)
      check_size_range("size", *op.fixed_output_size_, 1, kMaxFixedOutputSize);
    for (const double scale : op.scale_factors_)
      check_range("scale_factor", scale, 0, kMaxKernelSize);
    if (size_reference.type == Shape::kAbsent)
      return make_nchw_shape_like(input, input.channels(),
                                  op.compute_output_size(input.spatial_size()));
    check_ragged("the size reference", size_reference);
    TORCH_CHECK_VALUE(input.is_batched(), "input must be ragged or dense, got ", input);
    return Shape::make_nchw(Shape::kRagged, input.channels(), size_reference.spatial_size());
  }

  Value operator()(Values inputs) const {
    const Value& input = inputs[0];
    const std::optional<Layout>& target_layout = inputs[1].layout;
    const auto output_size = [&](Size size) { return compute_output_size(size); };
    if (onnx_options_) {
      const ImageBatch batch = input.to_image_batch();
      const Layout layout =
          target_layout ? *target_layout : map_image_sizes(batch.layout(), output_size);
      const ImageBatch output = Resampler::onnx_resize(batch.layout(), layout, *onnx_options_,
                                                       scale_factors_)(batch.values());
      return target_layout ? Value(output) : input.with_image_batch(output);
    }
    if (target_layout)
      return ops::resize(input.to_image_batch(), *target_layout, mode_, align_corners_);
    if (use_cuda_resampler(input)) {
      Resampler::InterpolationOptions options{.align_corners = align_corners_};
      if (!recompute_scale_factor_) options.scale_factors = scale_factors_;
      const Layout layout = map_image_sizes(input.ragged_layout(), output_size);
      return Resampler::interpolation(input.ragged_layout(), layout, mode_, options)(input.tensor);
    }
    if (mode_ == "nearest" && scale_factors_ == std::array{2.0, 2.0} && input.layout &&
        is_cpu_inference({input.tensor})) {
      return upsample_nearest_2x_on_cpu(input);
    }
    return apply_nchw_function(
        input, input.tensor.size(1), output_size,
        [&](const at::Tensor& images) { return interpolate_with_aten(images); });
  }

 private:
  Size compute_output_size(Size size) const {
    const auto scale_length = [&](int64_t length, double scale) {
      // ONNX Runtime multiplies in float32, where 10 * 0.7 is 7 and not 6.9999999.
      return static_cast<int64_t>(onnx_options_ ? length * static_cast<float>(scale)
                                                : length * scale);
    };
    return fixed_output_size_.value_or(Size{scale_length(size.height, scale_factors_[0]),
                                            scale_length(size.width, scale_factors_[1])});
  }

  at::Tensor interpolate_with_aten(const at::Tensor& images) const {
    const auto size = to_int_array(compute_output_size({images.size(2), images.size(3)}));
    std::optional<double> scale_y, scale_x;
    if (!fixed_output_size_ && !recompute_scale_factor_)
      std::tie(scale_y, scale_x) = std::pair(scale_factors_[0], scale_factors_[1]);
    if (mode_ == "bilinear")
      return at::upsample_bilinear2d(images, size, align_corners_, scale_y, scale_x);
    if (mode_ == "bicubic")
      return at::upsample_bicubic2d(images, size, align_corners_, scale_y, scale_x);
    return mode_ == "nearest" ? at::upsample_nearest2d(images, size, scale_y, scale_x)
                              : at::_upsample_nearest_exact2d(images, size, scale_y, scale_x);
  }

  std::string mode_;
  bool align_corners_, recompute_scale_factor_;
  std::optional<Resampler::OnnxResizeOptions> onnx_options_;
  std::optional<Size> fixed_output_size_;
  std::array<double, 2> scale_factors_{};
};

}  // namespace

std::vector<OpDef> define_spatial_operators() {
  return {
      {"max_pool2d", 1, 1, infer_pool_shape, make_max_pool_kernel},
      {"avg_pool2d", 1, 1, infer_pool_shape, make_avg_pool_kernel},
      {"adaptive_avg_pool2d", 1, 1, infer_adaptive_avg_pool_shape, make_adaptive_avg_pool_kernel},
      {"pad", 1, 1, infer_pad_shape, make_pad_kernel},
      {"pad_same", 1, 1, infer_pad_shape, make_pad_kernel},
      {"interpolate", 1, 2, Interpolate::infer_shape, construct_kernel<Interpolate>}};
}

}  // namespace nopad::detection
