#include <nopad/ops/layers/conv/geometry.h>
#include <nopad/ops/runtime/operator.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad {

Layout infer_conv_layout(const Layout& input, c10::IntArrayRef weight_shape,
                         const ops::ConvOptions& options) {
  TORCH_CHECK_VALUE(weight_shape.size() == 4 && weight_shape[0] > 0 && weight_shape[1] > 0,
                    "conv2d: weight must be 4-D and not empty, got shape ", weight_shape);
  TORCH_CHECK_VALUE(options.groups >= 1 && weight_shape[0] % options.groups == 0,
                    "conv2d: groups must be a positive divisor of the ", weight_shape[0],
                    " output channels, got ", options.groups);
  return infer_window_layout("conv2d", input, make_conv_window(weight_shape, options));
}

void check_matches_weight(const char* name, const at::Tensor& tensor, const at::Tensor& weight) {
  check_same_device("conv2d", "weight", weight, name, tensor);
  const at::ScalarType dtype = weight.scalar_type();
  TORCH_CHECK_TYPE(tensor.scalar_type() == dtype && (dtype == at::kFloat || dtype == at::kDouble),
                   "conv2d: ", name, " has dtype ", tensor.scalar_type(), " and weight has ", dtype,
                   ", but both must be float32, or both float64");
}

void check_conv_bias(const std::optional<at::Tensor>& bias, int64_t channels) {
  TORCH_CHECK_VALUE(!bias || (bias->dim() == 1 && bias->sym_size(0) == channels),
                    "conv2d: bias must be [", channels, "], got ", bias->sym_sizes());
}

void check_conv_input(const ImageBatch& input, c10::IntArrayRef weight_shape,
                      const ops::ConvOptions& options, const std::optional<ImageBatch>& residual) {
  TORCH_CHECK_VALUE(input.channels() == weight_shape[1] * options.groups, "conv2d: input has ",
                    input.channels(), " channels but weight ", weight_shape,
                    " with groups=", options.groups, " expects ", weight_shape[1] * options.groups);
  if (!residual) return;
  TORCH_CHECK_VALUE(residual->size() == input.size() && residual->channels() == weight_shape[0],
                    "conv2d: residual must have ", input.size(), " images of ", weight_shape[0],
                    " channels, got ", *residual);
  check_same_device("conv2d", "residual", residual->values(), "input", input.values());
}

bool is_pointwise(c10::IntArrayRef weight_shape, const ops::ConvOptions& options) {
  return weight_shape[2] == 1 && weight_shape[3] == 1 && options.groups == 1 &&
         options.stride == Size{1, 1} && options.padding == Size{0, 0};
}

ConvTable::ConvTable(const ConvShape& shape, const Layout& input, const Layout& output,
                     const Layout& residual, const OutputSubgrid& subgrid) {
  const auto [origin, stride] = subgrid;
  images.reserve(input.size());
  for (int64_t i = 0; i < input.size(); ++i) {
    const auto [height, width] = output.sizes()[i];
    const Dim2 subgrid_size{ceil_div(height - origin.y, stride.y),
                            ceil_div(width - origin.x, stride.x)};
    if (subgrid_size.y == 0 || subgrid_size.x == 0) continue;
    images.push_back({.first_tile = tile_count,
                      .input_offset = input.offsets()[i],
                      .output_offset = output.offsets()[i] + origin.y * width + origin.x,
                      .residual_offset = residual.offsets()[i],
                      .input_size = to_dim2(input.sizes()[i]),
                      .output_size = subgrid_size,
                      .residual_size = to_dim2(residual.sizes()[i]),
                      .output_stride = {stride.y * width, stride.x},
                      .padding = shape.padding});
    tile_count +=
        shape.count_tiles(&Dim2::y, subgrid_size.y) * shape.count_tiles(&Dim2::x, subgrid_size.x);
  }
}

}  // namespace nopad
