// Multi-head attention, Swin's window attention and deformable attention. The inputs are ragged:
// [tokens of all images, C] tensors, each with a Layout that lists the size of every image.
#include <ATen/ops/pad.h>
#include <ATen/ops/zeros_like.h>

#include <nopad/detection/graph/operators/attention.h>
#include <nopad/detection/graph/operators/window_partition.h>
#include <nopad/nested/box_batch.h>
#include <nopad/nested/segments.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {

ops::AttentionOptions parse_attention_options(const Node& node) {
  return {.heads = node.get<int64_t>("heads"),
          .scale = node.get<double>("scale"),
          .dropout = node.get("dropout", 0.0)};
}

void check_query_key_pair_count(Size query_map_size, Size key_map_size, int64_t group_count) {
  constexpr double kMaxPairs = 1LL << 32;
  TORCH_CHECK_VALUE(
      1.0 * query_map_size.pixels() * key_map_size.pixels() / group_count <= kMaxPairs,
      query_map_size.pixels(), " queries and ", key_map_size.pixels(),
      " keys are over the limit of 2^32 pairs");
}

namespace {

void check_query_key_value(const Node& node, Shapes inputs) {
  const Shape &query = inputs[0], &key = inputs[1], &value = inputs[2];
  check_ragged("query", query);
  check_ragged("key", key);
  check_ragged("value", value);
  const auto head_count = node.get<int64_t>("heads");
  check_divisible("query channels", query.channels(), "heads", head_count);
  check_divisible("value channels", value.channels(), "heads", head_count);
  check_equal("key channels", key.channels(), query.channels());
  check_range("key channels", key.channels(), 1, value.channels());
  check_equal("the spatial size of value", value.spatial_size(), key.spatial_size());
  check_range("dropout", node.get("dropout", 0.0), 0, 1);
}

/// The inputs are query, key, value and an optional additive mask. Each image's tokens are split
/// into "groups" equal sequences that attend only within themselves. Keys may have fewer channels
/// than values.
Shape infer_attention_shape(const Node& node, Shapes inputs) {
  check_query_key_value(node, inputs);
  const auto group_count = node.get<int64_t>("groups", 1);
  check_range("groups", group_count, 1, inputs[0].spatial_size().pixels());
  if (inputs[3].type != Shape::kAbsent) check_constant("mask", inputs[3], 2);
  check_query_key_pair_count(inputs[0].spatial_size(), inputs[1].spatial_size(), group_count);
  return Shape::make_nchw(Shape::kRagged, inputs[2].channels(), inputs[0].spatial_size());
}

/// Zero-pads each head from [tokens, C] `input` to [tokens, `channels`]. Q @ K.T is unchanged.
at::Tensor pad_heads(const at::Tensor& input, int64_t channels, int64_t head_count) {
  if (input.size(1) >= channels) return input;
  return at::pad(input.unflatten(1, {head_count, -1}), {0, (channels - input.size(1)) / head_count})
      .flatten(1);
}

/// Returns the token offsets after splitting each image into `group_count` equal-length sequences.
std::vector<int64_t> compute_group_offsets(const Layout& layout, int64_t group_count) {
  std::vector<int64_t> counts;
  for (const Size& size : layout.sizes()) {
    check_divisible("the token count", size.pixels(), "groups", group_count);
    counts.insert(counts.end(), group_count, size.pixels() / group_count);
  }
  return counts_to_offsets(counts);
}

Kernel make_attention_kernel(const Node& node) {
  return [base_options = parse_attention_options(node),
          group_count = node.get<int64_t>("groups", 1)](Values inputs) {
    const Value &query = inputs[0], &key = inputs[1], &value = inputs[2], &mask = inputs[3];
    if (!query.tensor.is_meta()) {
      for (const auto& [image, size] : std::views::enumerate(query.ragged_layout().sizes()))
        check_query_key_pair_count(size, key.ragged_layout().sizes().at(image), group_count);
    }
    ops::AttentionOptions options = base_options;
    if (mask.tensor.defined()) options.bias = mask.tensor.unsqueeze(0).unsqueeze(0);
    const auto to_tokens = [&](const Value& input) {
      return TokenBatch(pad_heads(input.tensor, value.tensor.size(1), options.heads),
                        compute_group_offsets(input.ragged_layout(), group_count));
    };
    return query.with_tensor(
        ops::attention(to_tokens(query), to_tokens(key), to_tokens(value), options).values());
  };
}

/// The inputs are the windows' query, key and value, the relative position bias table, and the
/// feature maps that were partitioned into the windows.
Shape infer_window_attention_shape(const Node& node, Shapes inputs) {
  constexpr int64_t kMaxBiasElements = 1 << 24;
  const Shape &query = inputs[0], &bias_table = inputs[3], &features = inputs[4];
  check_query_key_value(node, inputs);
  check_equal("key", inputs[1], query);
  check_equal("value", inputs[2], query);
  check_ragged("the feature map", features);
  // "count" is the number of windows per axis of a windowed ViT, which has no position bias.
  TORCH_CHECK_VALUE(!node.attributes.contains("count"), "attribute \"count\" is not supported");
  const WindowPartition partition(node);
  const Size window_size = partition.window_size(features.spatial_size());
  const auto head_count = node.get<int64_t>("heads");
  check_equal(
      "the bias table", bias_table,
      {Shape::kConstant, {(2 * window_size.height - 1) * (2 * window_size.width - 1), head_count}});
  check_equal("the token count", query.spatial_size().pixels(),
              partition.token_count(features.spatial_size()));
  check_limit("the bias element count", head_count * window_size.pixels() * window_size.pixels(),
              kMaxBiasElements);
  return query;
}

/// After the cyclic shift, windows in the last row or column contain pixels that wrapped around
/// from the opposite edge, which must not attend to the others. These bits select a window's mask.
constexpr int64_t kWrapsX = 1, kWrapsY = 2, kMaskVariantCount = 4;

/// Returns the relative position bias plus each mask: [kMaskVariantCount, heads, tokens, tokens].
at::Tensor compute_window_biases(const at::Tensor& bias_table, Size window_size, Size shift) {
  constexpr double kMaskedLogit = -100;
  const int64_t tokens_per_window = window_size.pixels();
  std::vector<int64_t> table_indices;
  std::vector<double> mask_values(kMaskVariantCount * tokens_per_window * tokens_per_window);
  for (int64_t pair_index = 0; pair_index < tokens_per_window * tokens_per_window; ++pair_index) {
    // `query` and `key` are positions in the window, with y in `height` and x in `width`.
    const Size query{pair_index / tokens_per_window / window_size.width,
                     pair_index / tokens_per_window % window_size.width};
    const Size key{pair_index % tokens_per_window / window_size.width,
                   pair_index % tokens_per_window % window_size.width};
    table_indices.push_back((query.height - key.height + window_size.height - 1) *
                                (2 * window_size.width - 1) +
                            query.width - key.width + window_size.width - 1);
    // Returns whether exactly one of `query` and `key` wrapped around along `axis`.
    const auto crosses_boundary = [&](int64_t Size::* axis) {
      const int64_t boundary = window_size.*axis - shift.*axis;
      return (query.*axis < boundary) != (key.*axis < boundary);
    };
    for (int64_t mask = 1; mask < kMaskVariantCount; ++mask) {
      if (((mask & kWrapsY) != 0 && crosses_boundary(&Size::height)) ||
          ((mask & kWrapsX) != 0 && crosses_boundary(&Size::width))) {
        mask_values[mask * tokens_per_window * tokens_per_window + pair_index] = kMaskedLogit;
      }
    }
  }
  const at::Tensor biases =
      bias_table.index_select(0, copy_to_device(table_indices, bias_table.device()));
  return biases.t()
      .reshape({1, -1, tokens_per_window, tokens_per_window})
      .add(copy_to_device(mask_values, bias_table.device())
               .to(box_dtype(bias_table.scalar_type()))
               .view({kMaskVariantCount, 1, tokens_per_window, tokens_per_window}));
}

Kernel make_window_attention_kernel(const Node& node) {
  return [base_options = parse_attention_options(node), partition = WindowPartition(node),
          window_size = node.get<Size>("window"),
          shift = node.get("shift", Size{0, 0})](Values inputs) {
    ops::AttentionOptions options = base_options;
    options.bias = compute_window_biases(inputs[3].tensor, window_size, shift);
    for (const Size& size : inputs[4].ragged_layout().sizes()) {
      const Size window_counts = partition.count_windows(size),
                 image_shift = partition.effective_shift(size);
      for (int64_t index = 0; index < window_counts.pixels(); ++index) {
        const bool wraps_y =
            image_shift.height > 0 && index / window_counts.width == window_counts.height - 1;
        const bool wraps_x =
            image_shift.width > 0 && index % window_counts.width == window_counts.width - 1;
        options.bias_tables.push_back((wraps_y ? kWrapsY : 0) | (wraps_x ? kWrapsX : 0));
      }
    }
    const auto offsets =
        counts_to_offsets(std::vector(options.bias_tables.size(), window_size.pixels()));
    const TokenBatch output =
        ops::attention({inputs[0].tensor, offsets}, {inputs[1].tensor, offsets},
                       {inputs[2].tensor, offsets}, options);
    return inputs[0].with_tensor(output.values());
  };
}

struct DeformableAttention {
  /// The indices of the inputs.
  enum Input : uint8_t {
    kValue,              // The tokens of all feature pyramid levels, concatenated.
    kReferencePoints,    // A normalized (x, y) point or (x, y, width, height) box for each query.
    kSamplingOffsets,    // [queries, heads * points * 2] sampling offsets from the reference.
    kLogits,             // [queries, heads * points] attention logits.
    kPointScales,        // [points] factors that convert an offset to a fraction of the box size.
    kFirstPyramidLevel,  // The remaining inputs provide only the size of each level.
  };

  explicit DeformableAttention(const Node& node)
      : head_count(node.get<int64_t>("heads")),
        points_per_level(node.get<std::vector<int64_t>>("points")),
        offset_scale(node.get<double>("scale")),
        use_nearest_sampling(node.get("is_discrete", false)) {
    constexpr int64_t kMaxPoints = 64;
    check_range("heads", head_count, 1, kMaxChannels);
    for (const int64_t count : points_per_level) check_range("points", count, 1, kMaxPoints);
    point_count = counts_to_offsets(points_per_level).back();
  }

  /// Returns the (width, height) of each point's level: [queries, 1, point_count, 2].
  at::Tensor make_level_sizes(const std::vector<Layout>& level_layouts,
                              const TokenBatch& queries) const {
    std::vector<double> sizes;
    for (int64_t image = 0; image < queries.size(); ++image) {
      for (const auto& [level, count] : std::views::zip(level_layouts, points_per_level)) {
        const auto [height, width] = level.sizes().at(image);
        for (int64_t i = 0; i < count; ++i) sizes.insert(sizes.end(), {1.0 * width, 1.0 * height});
      }
    }
    const at::Tensor image_sizes =
        copy_to_device(sizes, queries.values().device()).to(queries.values().dtype());
    return ops::segment_broadcast(image_sizes.view({queries.size(), -1}), queries.offsets())
        .view({-1, 1, point_count, 2});
  }

  Value operator()(Values inputs) const {
    const at::ScalarType dtype = box_dtype(inputs[kValue].tensor.scalar_type());
    const Layout& layout = inputs[kReferencePoints].ragged_layout();
    check_equal("the layout of the offsets", inputs[kSamplingOffsets].ragged_layout(), layout);
    check_equal("the layout of the logits", inputs[kLogits].ragged_layout(), layout);
    const TokenBatch queries(inputs[kReferencePoints].tensor.to(dtype), layout.offsets());
    const std::vector<Layout> level_layouts(
        std::from_range,
        std::views::transform(inputs.slice(kFirstPyramidLevel), &Value::ragged_layout));
    const at::Tensor reference = queries.values().unsqueeze(1).unsqueeze(1);
    at::Tensor offsets =
        inputs[kSamplingOffsets].tensor.to(dtype).reshape({-1, head_count, point_count, 2});
    if (reference.size(3) == 2) {
      offsets = offsets.div(make_level_sizes(level_layouts, queries));
    } else {
      const at::Tensor scales =
          inputs[kPointScales].tensor.to(dtype).mul(offset_scale).unsqueeze(1);
      offsets = offsets.mul(scales.mul(reference.slice(3, 2)));
    }
    at::Tensor locations = offsets.add(reference.slice(3, 0, 2));
    if (use_nearest_sampling) {
      const at::Tensor sizes = make_level_sizes(level_layouts, queries);
      const at::Tensor pixels = locations.detach().mul(sizes).add(0.5).trunc();
      locations = pixels.clamp(at::zeros_like(sizes), sizes.sub(1)).add(0.5).div(sizes);
    }
    const at::Tensor weights =
        inputs[kLogits].tensor.to(dtype).reshape({-1, head_count, point_count}).softmax(2);
    const TokenBatch value(inputs[kValue].tensor, inputs[kValue].ragged_layout().offsets());
    const TokenBatch output = ops::deformable_attention(
        value, level_layouts, queries.with_values(locations), weights, points_per_level);
    return ImageBatch(output.values(), layout);
  }

  static Shape infer_shape(const Node& node, Shapes inputs) {
    const DeformableAttention op(node);
    check_ragged("value", inputs[kValue]);
    check_ragged("reference", inputs[kReferencePoints]);
    check_ragged("offsets", inputs[kSamplingOffsets]);
    check_ragged("logits", inputs[kLogits]);
    for (const Shape& level : inputs.slice(kFirstPyramidLevel))
      check_ragged("each pyramid level", level);
    check_equal("the number of levels", inputs.size() - kFirstPyramidLevel,
                op.points_per_level.size());
    check_optional_weight("the point scales", inputs[kPointScales], op.point_count);
    const int64_t coordinate_count = inputs[kReferencePoints].channels();
    TORCH_CHECK_VALUE(coordinate_count == 2 || coordinate_count == 4,
                      "reference must have 2 or 4 channels, got ", coordinate_count);
    check_equal("offset channels", inputs[kSamplingOffsets].channels(),
                2 * op.head_count * op.point_count);
    check_equal("logit channels", inputs[kLogits].channels(), op.head_count * op.point_count);
    return Shape::make_nchw(Shape::kRagged, inputs[kValue].channels(),
                            inputs[kReferencePoints].spatial_size());
  }

  int64_t head_count;
  std::vector<int64_t> points_per_level;
  double offset_scale;
  bool use_nearest_sampling;
  int64_t point_count = 0;  // The total over all levels.
};

}  // namespace

std::vector<OpDef> define_attention_operators() {
  return {{"attention", 3, 4, infer_attention_shape, make_attention_kernel},
          {"window_attention", 5, 5, infer_window_attention_shape, make_window_attention_kernel},
          {"deformable_attention", DeformableAttention::kFirstPyramidLevel + 1, kMaxVariadicInputs,
           DeformableAttention::infer_shape, construct_kernel<DeformableAttention>}};
}

}  // namespace nopad::detection
