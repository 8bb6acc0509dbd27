// Channel selection, depth-to-space and space-to-depth.
#include <nopad/detection/graph/operators/spatial.h>
#include <nopad/detection/graph/operators/tokens.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/runtime/strided_copy.h>

namespace nopad::detection {
namespace {

Shape infer_select_channels_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  check_rank("input", input, 4);
  const auto channels = node.get<std::vector<int64_t>>("channels");
  for (const int64_t channel : channels) check_range("channels", channel, 0, input.channels() - 1);
  return make_nchw_shape_like(input, std::ssize(channels), input.spatial_size());
}

Kernel make_select_channels_kernel(const Node& node) {
  return [channels = node.get<std::vector<int64_t>>("channels")](Values inputs) {
    const at::Tensor& input = inputs[0].tensor;
    return inputs[0].with_tensor(input.index_select(1, copy_to_device(channels, input.device())));
  };
}

struct PixelShuffle : PixelShuffleGeometry {
  using PixelShuffleGeometry::PixelShuffleGeometry;

  int64_t compute_output_channels(int64_t channels) const {
    if (!is_depth_to_space) return channels * block_size * block_size;
    check_divisible("input channels", channels, "block squared", block_size * block_size);
    return channels / (block_size * block_size);
  }

  Value operator()(Values inputs) const {
    const Layout layout = map_image_sizes(inputs[0].ragged_layout(),
                                          [&](Size size) { return compute_output_size(size); });
    const at::Tensor& values = inputs[0].tensor;
    const int64_t channels = compute_output_channels(values.size(1));
    if (!is_cpu_inference({values})) {
      const auto permutation =
          compute_block_row_permutation(is_depth_to_space ? inputs[0].ragged_layout() : layout);
      const at::Tensor block_rows = values.reshape({std::ssize(permutation), -1});
      return ImageBatch(gather_rows(block_rows, permutation).view({-1, channels}), layout);
    }
    const ImageBatch input(make_channels_contiguous(values), inputs[0].ragged_layout());
    const ImageBatch output(allocate_output({layout.pixels(), channels}, values.options()), layout);
    for (int64_t i = 0; i < input.size(); ++i) {
      if (is_depth_to_space) {
        copy_strided(view_as_blocks(output[i], block_size), view_channels_as_blocks(input[i]));
      } else {
        copy_strided(view_channels_as_blocks(output[i]), view_as_blocks(input[i], block_size));
      }
    }
    return output;
  }

  /// Views a coarse [block_size^2 * C, H, W] `image` as [H, block_size, block_size, W, C].
  at::Tensor view_channels_as_blocks(const at::Tensor& image) const {
    return image.unflatten(0, {block_size, block_size, -1}).permute({3, 0, 1, 4, 2});
  }

  /// Returns the gather indices that reorder the input's block rows into the output's. A block row
  /// is `block_size` adjacent fine pixels, which are contiguous in both tensors.
  std::vector<int64_t> compute_block_row_permutation(const Layout& coarse_layout) const {
    std::vector<int64_t> permutation;
    for (const auto [height, width] : coarse_layout.sizes()) {
      const int64_t outer_count = is_depth_to_space ? block_size : width;
      const int64_t inner_count = is_depth_to_space ? width : block_size;
      for (int64_t y = 0; y < height; ++y) {
        const int64_t offset = std::ssize(permutation);
        for (int64_t i = 0; i < outer_count; ++i) {
          for (int64_t j = 0; j < inner_count; ++j)
            permutation.push_back(offset + j * outer_count + i);
        }
      }
    }
    return permutation;
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    check_ragged("input", inputs[0]);
    const PixelShuffle shuffle(node);
    return make_nchw_shape_like(inputs[0], shuffle.compute_output_channels(inputs[0].channels()),
                                shuffle.compute_output_size(inputs[0].spatial_size()));
  }
};

}  // namespace

PixelShuffleGeometry::PixelShuffleGeometry(const Node& node)
    : block_size(node.get<int64_t>("block")), is_depth_to_space(node.op == "depth_to_space") {
  check_range("block", block_size, 1, kMaxUpscaleFactor);
}

Size PixelShuffleGeometry::compute_output_size(Size size) const {
  if (is_depth_to_space) return {size.height * block_size, size.width * block_size};
  check_divisible("the input height", size.height, "block", block_size);
  check_divisible("the input width", size.width, "block", block_size);
  return {size.height / block_size, size.width / block_size};
}

std::vector<OpDef> define_shuffle_operators() {
  return {{"select_channels", 1, 1, infer_select_channels_shape, make_select_channels_kernel},
          {"space_to_depth", 1, 1, PixelShuffle::infer_shape, construct_kernel<PixelShuffle>},
          {"depth_to_space", 1, 1, PixelShuffle::infer_shape, construct_kernel<PixelShuffle>}};
}

}  // namespace nopad::detection
