#include <nopad/ops/layers/resample/resample.h>
#include <nopad/ops/runtime/linear_autograd.h>
#include <nopad/ops/runtime/operator.h>

namespace nopad {
namespace {

template <bool is_backward>
at::Tensor resample_batch(const at::Tensor& input, c10::SymIntArrayRef sizes,
                          c10::SymIntArrayRef output_sizes, int64_t filter,
                          c10::ArrayRef<double> parameters) {
  check_floating("resample", "input", input);
  const Layout forward_input_layout = Layout::from_flat(to_concrete_ints(sizes));
  const Layout forward_output_layout = Layout::from_flat(to_concrete_ints(output_sizes));
  const Layout &source_layout = is_backward ? forward_output_layout : forward_input_layout,
               &target_layout = is_backward ? forward_input_layout : forward_output_layout;
  TORCH_CHECK_VALUE(input.dim() == 2 && input.sym_size(0) == source_layout.pixels(),
                    "resample: input must be [", source_layout.pixels(), ", channels], got ",
                    input.sym_sizes());
  TORCH_CHECK_VALUE(forward_output_layout.size() == forward_input_layout.size(),
                    "resample: sizes has ", forward_input_layout.size(),
                    " images but output_sizes has ", forward_output_layout.size());
  TORCH_CHECK_VALUE(std::ssize(parameters) == 2 * kAxisParameterCount * target_layout.size(),
                    "resample: parameters must have ",
                    2 * kAxisParameterCount * target_layout.size(), " values, got ",
                    parameters.size());
  TORCH_CHECK_VALUE(filter >= 0 && filter <= std::to_underlying(Filter::kOnnxCubic),
                    "resample: filter must be a value of the Filter enum, got ", filter);
  at::Tensor output = allocate_output({target_layout.pixels(), input.sym_size(1)}, input.options());
  if (output.is_meta()) return output;

  Workspace workspace(input.device());
  const at::Tensor values = input.contiguous();
  dispatch_float_type(input.scalar_type(), [&]<typename T>(T) {
    TapLists<OpMath<T>> tap_lists;
    std::vector<ResampledImage> images;
    const double* axis_parameters = parameters.data();
    for (int64_t i = 0; i < target_layout.size(); ++i) {
      const int64_t first_tap_list = std::ssize(tap_lists.offsets) - 1;
      images.push_back({source_layout.offsets()[i],
                        target_layout.offsets()[i],
                        source_layout.sizes()[i].width,
                        target_layout.sizes()[i].width,
                        {first_tap_list, first_tap_list + target_layout.sizes()[i].height}});
      for (const auto axis : {&Size::height, &Size::width}) {
        tap_lists.append(static_cast<Filter>(filter), axis_parameters,
                         forward_input_layout.sizes()[i].*axis,
                         forward_output_layout.sizes()[i].*axis, is_backward);
        axis_parameters += kAxisParameterCount;
      }
    }
    workspace.run(Resample<T>{workspace.upload(images), workspace.upload(tap_lists.offsets),
                              workspace.upload(tap_lists.taps), target_layout.size(),
                              output.size(1), output.size(0), values.const_data_ptr<T>(),
                              output.data_ptr<T>()});
  });
  return output;
}

/// Returns the enumerator `first + i`, where `names[i] == name`. Errors name `argument_name`.
template <typename Enum>
Enum parse_enum(std::string_view name, c10::ArrayRef<std::string_view> names, Enum first,
                const char* argument_name) {
  const auto index = std::ranges::find(names, name) - names.begin();
  TORCH_CHECK_VALUE(index < std::ssize(names), argument_name, " must be ",
                    c10::Join(", ", names.slice(0, names.size() - 1)), " or ", names.back(),
                    ", got ", name);
  return static_cast<Enum>(std::to_underlying(first) + index);
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  const std::string arguments =
      "(Tensor input, SymInt[] sizes, SymInt[] output_sizes, int filter, float[] parameters) -> "
      "Tensor";
  define_operator(library, "resample" + arguments, resample_batch<false>, make_linear_autograd());
  define_operator(library, "resample_backward" + arguments, resample_batch<true>,
                  make_linear_autograd());
}

}  // namespace

Resampler Resampler::with_parameters(
    c10::function_ref<AxisParameters(int64_t, int64_t Size::*)> make_axis_parameters) && {
  for (int64_t image_index = 0; image_index < input_.size(); ++image_index) {
    for (const auto axis : {&Size::height, &Size::width}) {
      parameters_.append_range(make_axis_parameters(image_index, axis));
    }
  }
  return std::move(*this);
}

Resampler Resampler::interpolation(const Layout& input, const Layout& output, std::string_view mode,
                                   const InterpolationOptions& options) {
  Filter filter = parse_enum(mode, {"nearest", "nearest-exact", "bilinear", "bicubic"},
                             Filter::kNearest, "resize: mode");
  if (options.antialias) {
    filter = filter == Filter::kBicubic ? Filter::kAntialiasBicubic : Filter::kAntialiasBilinear;
  }
  return Resampler(input, output, filter).with_parameters([&](int64_t, int64_t Size::* axis) {
    const double factor = options.scale_factors[axis == &Size::height ? 0 : 1];
    return AxisParameters{factor > 0 ? 1 / factor : 0, options.align_corners ? 1.0 : 0.0,
                          options.quantize_weights ? 1.0 : 0.0};
  });
}

Resampler::OnnxResizeOptions::OnnxResizeOptions(std::string_view mode, std::string_view coordinates,
                                                std::string_view rounding, double cubic_coefficient)
    : filter(parse_enum(mode, {"nearest", "linear", "cubic"}, Filter::kOnnxNearest, "mode")),
      coordinates(parse_enum(coordinates,
                             {"half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"},
                             OnnxCoordinates::kHalfPixel, "coordinate_transformation_mode")),
      rounding(parse_enum(rounding, {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"},
                          OnnxRounding::kPreferFloor, "nearest_mode")),
      cubic_coefficient(cubic_coefficient) {
  TORCH_CHECK_VALUE(std::abs(cubic_coefficient) <= INT32_MAX,
                    "cubic_coeff_a must be within the int32 range, got ", cubic_coefficient);
}

Resampler Resampler::onnx_resize(const Layout& input, const Layout& output,
                                 const OnnxResizeOptions& options,
                                 std::array<double, 2> scale_factors) {
  return Resampler(input, output, options.filter)
      .with_parameters([&](int64_t image_index, int64_t Size::* axis) {
        const Size input_size = input.sizes()[image_index],
                   output_size = output.sizes().at(image_index);
        double scale = scale_factors[axis == &Size::height ? 0 : 1];
        // ONNX Runtime copies an image whose size is unchanged, regardless of the scales.
        if (scale == 0 || input_size == output_size)
          scale = static_cast<float>(output_size.*axis) / input_size.*axis;
        return AxisParameters{scale, static_cast<double>(options.coordinates),
                              static_cast<double>(options.rounding), options.cubic_coefficient};
      });
}

Resampler Resampler::average(const Layout& input, const Layout& output, const ops::Window& window,
                             bool count_include_pad, std::optional<int64_t> divisor_override) {
  return Resampler(input, output, Filter::kAverage)
      .with_parameters([&](int64_t, int64_t Size::* axis) {
        double divisor = count_include_pad ? kIncludePadding : kExcludePadding;
        if (divisor_override) divisor = axis == &Size::height ? *divisor_override : 1;
        return AxisParameters{1.0 * window.kernel.*axis, 1.0 * window.stride.*axis,
                              1.0 * window.padding.*axis, divisor};
      });
}

Resampler Resampler::adaptive_average(const Layout& input, const Layout& output) {
  return Resampler(input, output, Filter::kAdaptiveAverage)
      .with_parameters([](int64_t, int64_t Size::*) { return AxisParameters{}; });
}

Resampler Resampler::padding(const Layout& input, const Layout& output, std::string_view mode,
                             c10::ArrayRef<Size> top_left_padding) {
  const Filter filter = parse_enum(mode, {"constant", "reflect", "replicate", "circular"},
                                   Filter::kZeros, "pad: mode");
  return Resampler(input, output, filter)
      .with_parameters([&](int64_t image_index, int64_t Size::* axis) {
        const int64_t size = input.sizes()[image_index].*axis,
                      leading_padding = top_left_padding[image_index].*axis;
        const int64_t max_padding =
            std::max(leading_padding, output.sizes()[image_index].*axis - size - leading_padding);
        TORCH_CHECK_VALUE(filter != Filter::kReflect || max_padding < size, "pad: image ",
                          image_index, " of size ", input.sizes()[image_index],
                          " is too small for reflect padding of ", max_padding);
        return AxisParameters{1.0 * leading_padding};
      });
}

ImageBatch Resampler::operator()(const at::Tensor& values) const {
  return {call_operator<&resample_batch<false>>(
              "nopad::resample", values, to_sym_ints(input_.flat()), to_sym_ints(output_.flat()),
              static_cast<int64_t>(filter_), parameters_),
          output_};
}

at::Tensor Resampler::backward(const at::Tensor& grad_output) const {
  return call_operator<&resample_batch<true>>(
      "nopad::resample_backward", grad_output, to_sym_ints(input_.flat()),
      to_sym_ints(output_.flat()), static_cast<int64_t>(filter_), parameters_);
}

}  // namespace nopad
