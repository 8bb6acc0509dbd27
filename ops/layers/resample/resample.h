// Resizing, average pooling and padding are all separable weighted sums, so one deterministic
// kernel computes each of them, and their gradients, for an entire batch.
#pragma once

#include <array>

#include <nopad/ops/layers.h>
#include <nopad/ops/layers/resample/taps.h>

namespace nopad {

class Resampler {
 public:
  struct InterpolationOptions {
    bool align_corners = false, antialias = false;
    bool quantize_weights = false;  // Rounds weights to int16, like ATen's CPU kernel for uint8.
    std::array<double, 2> scale_factors{};  // (y, x); 0 means output size / input size.
  };

  /// The attributes of ONNX's Resize. The constructor takes their ONNX string values.
  struct OnnxResizeOptions {
    OnnxResizeOptions(std::string_view mode, std::string_view coordinates,
                      std::string_view rounding, double cubic_coefficient);

    Filter filter;
    OnnxCoordinates coordinates;
    OnnxRounding rounding;
    double cubic_coefficient;
  };

  /// Resizes like ONNX Runtime. A scale factor of 0 means the ratio of the output and input sizes.
  static Resampler onnx_resize(const Layout& input, const Layout& output,
                               const OnnxResizeOptions& options,
                               std::array<double, 2> scale_factors);
  /// `mode` is "nearest", "nearest-exact", "bilinear" or "bicubic".
  static Resampler interpolation(const Layout& input, const Layout& output, std::string_view mode,
                                 const InterpolationOptions& options);
  static Resampler interpolation(const Layout& input, const Layout& output, std::string_view mode) {
    return interpolation(input, output, mode, {});
  }
  static Resampler average(const Layout& input, const Layout& output, const ops::Window& window,
                           bool count_include_pad, std::optional<int64_t> divisor_override);
  static Resampler adaptive_average(const Layout& input, const Layout& output);
  /// `mode` is "constant" (zeros), "reflect", "replicate" or "circular". `top_left_padding` has one
  /// entry per image.
  static Resampler padding(const Layout& input, const Layout& output, std::string_view mode,
                           c10::ArrayRef<Size> top_left_padding);

  /// Resamples `values` [input pixels, channels].
  ImageBatch operator()(const at::Tensor& values) const;
  at::Tensor backward(const at::Tensor& grad_output) const;

 private:
  using AxisParameters = std::array<double, kAxisParameterCount>;

  Resampler(Layout input, Layout output, Filter filter)
      : input_(std::move(input)), output_(std::move(output)), filter_(filter) {}

  /// Calls `make_axis_parameters(image, axis)` for both axes of each image.
  Resampler with_parameters(
      c10::function_ref<AxisParameters(int64_t, int64_t Size::*)> make_axis_parameters) &&;

  Layout input_, output_;
  Filter filter_;
  std::vector<double> parameters_;
};

}  // namespace nopad
