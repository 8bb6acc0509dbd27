#include <nopad/ops/layers/conv_transpose/conv_transpose.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad {
namespace {

/// Adds pixel `p` of `source` to pixel `p * stride + offset` of `destination`, if that is in
/// bounds. Both tensors are [C, H, W].
void add_strided(at::Tensor source, at::Tensor destination, Size stride, Size offset) {
  for (const auto& [dim, axis] : {std::pair(1, &Size::height), std::pair(2, &Size::width)}) {
    const int64_t step = stride.*axis;
    const int64_t first_source_index = ceil_div(std::max<int64_t>(-(offset.*axis), 0), step);
    destination =
        destination.slice(dim, first_source_index * step + offset.*axis, std::nullopt, step);
    const int64_t count = std::min(source.size(dim) - first_source_index, destination.size(dim));
    if (count <= 0) return;
    source = source.narrow(dim, first_source_index, count);
    destination = destination.narrow(dim, 0, count);
  }
  destination.add_(source);
}

}  // namespace

PackedTransposedConv::PackedTransposedConv(const at::Tensor& weight,
                                           const std::optional<at::Tensor>& bias,
                                           const ops::ConvOptions& options)
    : stride_(options.stride),
      bias_(bias ? *bias : weight.new_zeros({weight.size(1) * options.groups})) {
  // [output channels, input channels / groups, kernel height, kernel width]
  const at::Tensor filters =
      weight.unflatten(0, {options.groups, -1}).transpose(1, 2).flatten(0, 1);
  for (int64_t y = 0; y < filters.size(2); ++y) {
    for (int64_t x = 0; x < filters.size(3); ++x) {
      const at::Tensor tap_weight = filters.narrow(2, y, 1).narrow(3, x, 1);
      taps_.push_back({{y * options.dilation.height - options.padding.height,
                        x * options.dilation.width - options.padding.width},
                       PackedConv(tap_weight.contiguous(), {}, {.groups = options.groups})});
    }
  }
}

ImageBatch PackedTransposedConv::operator()(const ImageBatch& input,
                                            const Layout& output_layout) const {
  const ImageBatch output(allocate_output({output_layout.pixels(), bias_.size(0)}, bias_.options()),
                          output_layout);
  output.values().copy_(bias_);
  for (const auto& [offset, conv] : taps_) {
    const ImageBatch tap_output = conv(input, {});
    for (int64_t i = 0; i < input.size(); ++i)
      add_strided(tap_output[i], output[i], stride_, offset);
  }
  return output;
}

}  // namespace nopad
