// Window partitioning, its inverse, and Swin's patch merging. Tensors have one row per pixel or
// token, and a Layout lists the size of each image.
#include <ATen/ops/cat.h>

#include <nopad/detection/graph/operators/spatial.h>
#include <nopad/detection/graph/operators/window_partition.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad::detection {

WindowPartition::WindowPartition(const Node& node)
    : windows_per_axis_(node.get<int64_t>("count", 0)),
      window_size_(node.get("window", Size{1, 1})),
      shift_(node.get("shift", Size{0, 0})),
      shift_before_padding_(node.get("rolls_first", false)) {
  constexpr int64_t kMaxWindowsPerAxis = 32, kMaxAttentionWindowSize = 32;
  check_range("count", windows_per_axis_, 0, kMaxWindowsPerAxis);
  check_size_range("window", window_size_, 1, kMaxAttentionWindowSize);
  for (const auto axis : kSpatialAxes)
    check_range("shift", shift_.*axis, 0, window_size_.*axis - 1);
}

Size WindowPartition::window_size(Size feature_size) const {
  if (windows_per_axis_ == 0) return window_size_;
  check_divisible("the feature map height", feature_size.height, "the window count",
                  windows_per_axis_);
  check_divisible("the feature map width", feature_size.width, "the window count",
                  windows_per_axis_);
  return {feature_size.height / windows_per_axis_, feature_size.width / windows_per_axis_};
}

Size WindowPartition::count_windows(Size feature_size) const {
  const Size window_extent = window_size(feature_size);
  return {ceil_div(feature_size.height, window_extent.height),
          ceil_div(feature_size.width, window_extent.width)};
}

Size WindowPartition::effective_shift(Size feature_size) const {
  if (shift_before_padding_) return shift_;
  const Size window_counts = count_windows(feature_size);
  return {window_counts.height > 1 ? shift_.height : 0, window_counts.width > 1 ? shift_.width : 0};
}

int64_t WindowPartition::token_count(Size feature_size) const {
  const int64_t class_token_count = windows_per_axis_ > 0 ? 1 : 0;
  return count_windows(feature_size).pixels() *
         (window_size(feature_size).pixels() + class_token_count);
}

std::vector<int64_t> WindowPartition::compute_pixel_indices(const Layout& feature_layout) const {
  const int64_t fill_token_index = feature_layout.pixels();
  std::vector<int64_t> indices;
  for (const auto& [size, offset] :
       std::views::zip(feature_layout.sizes(), feature_layout.offsets())) {
    const Size window_extent = window_size(size), window_counts = count_windows(size),
               shift = effective_shift(size);
    // Returns the coordinate in the feature map along `axis`, or -1 for padding.
    const auto get_source_coordinate = [&](int64_t Size::* axis, int64_t window_index,
                                           int64_t index_in_window) {
      const int64_t position = window_index * window_extent.*axis + index_in_window,
                    length = size.*axis;
      if (shift_before_padding_) return position < length ? (position + shift.*axis) % length : -1;
      const int64_t shifted =
          (position + shift.*axis) % (window_counts.*axis * window_extent.*axis);
      return shifted < length ? shifted : -1;
    };
    for (int64_t window_index = 0; window_index < window_counts.pixels(); ++window_index) {
      if (windows_per_axis_ > 0) indices.push_back(fill_token_index);
      for (int64_t token = 0; token < window_extent.pixels(); ++token) {
        const int64_t y = get_source_coordinate(&Size::height, window_index / window_counts.width,
                                                token / window_extent.width);
        const int64_t x = get_source_coordinate(&Size::width, window_index % window_counts.width,
                                                token % window_extent.width);
        indices.push_back(y < 0 || x < 0 ? fill_token_index : offset + y * size.width + x);
      }
    }
  }
  return indices;
}

Layout WindowPartition::compute_token_layout(const Layout& feature_layout) const {
  return map_image_sizes(feature_layout, [&](Size size) { return Size{token_count(size), 1}; });
}

namespace {

/// Appends the row that padding and class tokens gather: `class_token` if defined, or else zeros.
at::Tensor append_fill_token(const at::Tensor& values, const at::Tensor& class_token = {}) {
  return at::cat({values, class_token.defined() ? class_token.to(values.dtype()).unsqueeze(0)
                                                : values.new_zeros({1, values.size(1)})});
}

Shape infer_to_windows_shape(const Node& node, Shapes inputs) {
  const Shape& input = inputs[0];
  check_ragged("input", input);
  check_optional_weight("the class token", inputs[1], input.channels());
  return make_token_shape(input.channels(),
                          WindowPartition(node).token_count(input.spatial_size()));
}

Kernel make_to_windows_kernel(const Node& node) {
  return [partition = WindowPartition(node)](Values inputs) -> Value {
    const Layout& feature_layout = inputs[0].ragged_layout();
    const at::Tensor values = append_fill_token(inputs[0].tensor, inputs[1].tensor);
    return ImageBatch(gather_rows(values, partition.compute_pixel_indices(feature_layout)),
                      partition.compute_token_layout(feature_layout));
  };
}

/// Inverts "to_windows". The second input provides the sizes of the original feature maps.
Shape infer_from_windows_shape(const Node& node, Shapes inputs) {
  const Shape &tokens = inputs[0], &features = inputs[1];
  check_ragged("tokens", tokens);
  check_ragged("the feature map", features);
  check_equal("the token count", tokens.spatial_size().pixels(),
              WindowPartition(node).token_count(features.spatial_size()));
  return Shape::make_nchw(Shape::kRagged, tokens.channels(), features.spatial_size());
}

Kernel make_from_windows_kernel(const Node& node) {
  return [partition = WindowPartition(node)](Values inputs) {
    const Layout& feature_layout = inputs[1].ragged_layout();
    check_equal("the token layout", inputs[0].ragged_layout(),
                partition.compute_token_layout(feature_layout));
    std::vector<int64_t> token_index_by_pixel(feature_layout.pixels() + 1);
    for (const auto& [token, pixel_index] :
         std::views::enumerate(partition.compute_pixel_indices(feature_layout)))
      token_index_by_pixel[pixel_index] = token;
    token_index_by_pixel.pop_back();  // Drops the entry of the fill token.
    return inputs[1].with_tensor(gather_rows(inputs[0].tensor, token_index_by_pixel));
  };
}

Size compute_merged_size(Size size) { return {ceil_div(size.height, 2), ceil_div(size.width, 2)}; }

/// Concatenates the channels of each 2x2 block of pixels in column-major order, as Swin does.
Shape infer_merge_patches_shape(const Node& /*node*/, Shapes inputs) {
  const Shape& input = inputs[0];
  check_ragged("input", input);
  return make_nchw_shape_like(input, 4 * input.channels(),
                              compute_merged_size(input.spatial_size()));
}

Kernel make_merge_patches_kernel(const Node& /*node*/) {
  const WindowPartition patch_partition(
      {.op = "to_windows", .attributes = {{"window", Size{2, 2}}}});
  return [patch_partition](Values inputs) -> Value {
    const Layout& layout = inputs[0].ragged_layout();
    std::vector<int64_t> indices = patch_partition.compute_pixel_indices(layout);
    // Convert each 2x2 patch from row-major to column-major order.
    for (size_t i = 0; i < indices.size(); i += 4) std::swap(indices[i + 1], indices[i + 2]);
    const at::Tensor values = gather_rows(append_fill_token(inputs[0].tensor), indices);
    return ImageBatch(values.view({-1, 4 * values.size(1)}),
                      map_image_sizes(layout, [](Size size) { return compute_merged_size(size); }));
  };
}

}  // namespace

std::vector<OpDef> define_window_partition_operators() {
  return {{"to_windows", 1, 2, infer_to_windows_shape, make_to_windows_kernel},
          {"from_windows", 2, 2, infer_from_windows_shape, make_from_windows_kernel},
          {"merge_patches", 1, 1, infer_merge_patches_shape, make_merge_patches_kernel}};
}

}  // namespace nopad::detection
