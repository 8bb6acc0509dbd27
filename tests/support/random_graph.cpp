#include "random_graph.h"

#include <ATen/Context.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <random>

namespace nopad::detection {
namespace {

at::Tensor compute_unary_reference(const std::string& op, const at::Tensor& x) {
  if (op == "relu") return x.relu();
  if (op == "relu6") return x.clamp(0, 6);
  if (op == "hardswish") return at::hardswish(x);
  if (op == "silu") return at::silu(x);
  if (op == "gelu") return at::gelu(x);
  if (op == "sigmoid") return x.sigmoid();
  if (op == "hardsigmoid") return at::hardsigmoid(x);
  if (op == "leaky_relu") return at::leaky_relu(x, 0.01);
  TORCH_CHECK(op == "tanh", "no reference for the operator ", op);
  return x.tanh();
}

/// Each `add_*` method appends nodes that read `x`, and returns their result.
class RandomGraphGenerator {
 public:
  explicit RandomGraphGenerator(int seed) : seed_(seed), engine_(seed) {}

  ReferenceGraph generate(const ImageBatch& input) && {
    at::manual_seed(seed_);
    const Feature images = graph_.add_input(input);
    const int64_t input_height = images.images.front().size(2);
    features_.push_back(add_activation(graph_.add_conv(images, {draw_channels(), {3, 3}})));
    for (const Block block : select_blocks()) {
      Feature output = (this->*block)(draw(0, 3) > 0 ? features_.back() : draw_feature());
      // The first image must stay tall enough for several bands, and small enough to be fast.
      while (output.images.front().size(2) > 3 * input_height / 2)
        output = add_downsampling(output);
      while (output.images.front().size(2) < input_height / 3) output = add_upsampling(output, 2);
      features_.push_back(std::move(output));
    }
    graph_.add_output(draw_feature());
    graph_.add_output(add_mean(draw_feature()));
    const std::vector<int64_t> use_counts = graph_.graph().count_uses();
    for (const Feature& feature : features_) {
      if (use_counts[feature.id] == 0) graph_.add_output(feature);
    }
    return std::move(graph_);
  }

 private:
  using Block = Feature (RandomGraphGenerator::*)(const Feature&);

  /// Returns half of all blocks, in random order. The seed `seed_ ^ 1` has the other half.
  std::vector<Block> select_blocks() const {
    using Self = RandomGraphGenerator;
    std::vector<Block> blocks{&Self::add_direct_conv,
                              &Self::add_dilated_conv,
                              &Self::add_grouped_conv,
                              &Self::add_inverted_bottleneck<3>,
                              &Self::add_inverted_bottleneck<5>,
                              &Self::add_inverted_bottleneck<7>,
                              &Self::add_winograd_convs,
                              &Self::add_strided_winograd_conv,
                              &Self::add_conv_with_large_padding,
                              &Self::add_residual_before_activation,
                              &Self::add_residual_after_activation,
                              &Self::add_resized_residual,
                              &Self::add_upsampled_residual,
                              &Self::add_folded_conv_pads,
                              &Self::add_folded_pool_pads,
                              &Self::add_unfolded_pad,
                              &Self::add_pool_pyramid,
                              &Self::add_average_pools,
                              &Self::add_upsampled_conv,
                              &Self::add_pixel_shuffles,
                              &Self::add_nested_cat,
                              &Self::add_repeated_cat,
                              &Self::add_squeeze_excitation,
                              &Self::add_constant_arithmetic,
                              &Self::add_unfused_activations,
                              &Self::add_eager_operator,
                              &Self::add_shared_wide_input,
                              &Self::add_multi_slice_input};
    std::ranges::shuffle(blocks, std::mt19937(seed_ / 2));
    const auto middle = blocks.begin() + std::ssize(blocks) / 2;
    return seed_ % 2 == 0 ? std::vector(blocks.begin(), middle) : std::vector(middle, blocks.end());
  }

  // Random choices. Bounds are inclusive.

  int64_t draw(int64_t min, int64_t max) { return min + engine_() % (max - min + 1); }
  template <typename T>
  T draw_from(std::initializer_list<T> choices) {
    return choices.begin()[draw(0, std::ssize(choices) - 1)];
  }
  int64_t draw_channels() { return draw_from({5, 8, 11, 16, 19, 27}); }
  Size draw_odd_kernel() { return {draw_from({1, 3, 5}), draw_from({1, 3})}; }
  Feature draw_feature() { return features_[draw(0, std::ssize(features_) - 1)]; }

  /// Returns an earlier feature with the image sizes of `x`, or `x`.
  Feature draw_peer(const Feature& x) {
    std::vector<const Feature*> peers;
    for (const Feature& feature : features_) {
      if (feature.size_key == x.size_key && feature.id != x.id) peers.push_back(&feature);
    }
    return peers.empty() ? x : *peers[draw(0, std::ssize(peers) - 1)];
  }

  // Single operators.

  Feature add_unary(const std::string& op, const Feature& x) {
    return graph_.add_node(op, {x}, {},
                           [&](at::TensorList t) { return compute_unary_reference(op, t[0]); });
  }

  /// Cycles through the activations that a convolution can fuse.
  Feature add_activation(const Feature& x) {
    constexpr std::array kNames{"relu", "relu6", "hardswish", "silu", "gelu"};
    return add_unary(kNames[(seed_ + activation_count_++) % kNames.size()], x);
  }

  /// `x` is ragged, and may become either operand.
  Feature add_binary(const std::string& op, const Feature& x, const Feature& y) {
    const bool is_swapped = op != "div" && draw(0, 1) == 1;
    Feature output =
        graph_.add_node(op, {is_swapped ? y : x, is_swapped ? x : y}, {}, [&](at::TensorList t) {
          if (op == "add") return t[0].add(t[1]);
          if (op == "sub") return t[0].sub(t[1]);
          return op == "mul" ? t[0].mul(t[1]) : t[0].div(t[1]);
        });
    output.size_key = x.size_key;
    return output;
  }

  Feature add_projection(const Feature& x, int64_t channels) {
    return add_activation(graph_.add_conv(x, {channels}));
  }

  Feature add_cat(const std::vector<Feature>& inputs) {
    return graph_.add_node("cat", inputs, {{"dim", 1}},
                           [](at::TensorList t) { return at::cat(t, 1); });
  }

  Feature add_narrow(const Feature& x, int64_t start, int64_t length) {
    return graph_.add_node("narrow", {x}, {{"dim", 1}, {"start", start}, {"length", length}},
                           [&](at::TensorList t) { return t[0].narrow(1, start, length); });
  }

  Feature add_random_slice(const Feature& x) {
    const int64_t length = draw(std::min<int64_t>(x.channels(), 3), x.channels());
    return add_narrow(x, draw(0, x.channels() - length), length);
  }

  Feature add_mean(const Feature& x) {
    return graph_.add_node(
        "mean", {x}, {{"dim", {2, 3}}}, [](at::TensorList t) { return t[0].mean({2, 3}, true); },
        "mean");
  }

  Feature add_pool(const std::string& op, const Feature& x, int64_t kernel, int64_t stride,
                   int64_t padding, bool ceil_mode = false) {
    const bool is_centered = kernel == 2 * padding + 1 && !ceil_mode;
    return graph_.add_node(
        op, {x},
        {{"kernel_size", {kernel, kernel}},
         {"stride", {stride, stride}},
         {"padding", {padding, padding}},
         {"ceil_mode", ceil_mode}},
        [&](at::TensorList t) {
          return op == "max_pool2d" ? at::max_pool2d(t[0], kernel, stride, padding, 1, ceil_mode)
                                    : at::avg_pool2d(t[0], kernel, stride, padding, ceil_mode);
        },
        is_centered ? ReferenceGraph::format_stride(stride) : graph_.make_unique_size_change());
  }

  Feature add_downsampling(const Feature& x) {
    return draw(0, 1) == 0 ? add_pool("max_pool2d", x, 3, 2, 1)
                           : graph_.add_conv(x, {draw_channels(), draw_odd_kernel(), 2});
  }

  Feature add_upsampling(const Feature& x, int64_t factor) {
    return graph_.add_node(
        "interpolate", {x}, {{"mode", "nearest"}, {"scale_factor", {factor, factor}}},
        [&](at::TensorList t) {
          return at::upsample_nearest2d(t[0], {t[0].size(2) * factor, t[0].size(3) * factor});
        },
        c10::str('*', factor));
  }

  Feature add_resize_like(const Feature& x, const Feature& target) {
    Feature output = graph_.add_node(
        "interpolate", {x, target}, {{"mode", "nearest"}},
        [](at::TensorList t) { return at::upsample_nearest2d(t[0], t[1].sizes().slice(2)); });
    output.size_key = target.size_key;
    return output;
  }

  /// A coarse pixel has its channels in the order [row in block, column in block, fine channel].
  Feature add_depth_to_space(const Feature& x, int64_t block) {
    return graph_.add_node(
        "depth_to_space", {x}, {{"block", block}},
        [&](at::TensorList t) {
          const int64_t height = t[0].size(2), width = t[0].size(3);
          return t[0]
              .reshape({block, block, -1, height, width})
              .permute({2, 3, 0, 4, 1})
              .reshape({1, -1, height * block, width * block});
        },
        c10::str('*', block));
  }

  Feature add_space_to_depth(const Feature& x, int64_t block) {
    return graph_.add_node(
        "space_to_depth", {x}, {{"block", block}},
        [&](at::TensorList t) {
          const int64_t height = t[0].size(2) / block, width = t[0].size(3) / block;
          return t[0]
              .reshape({-1, height, block, width, block})
              .permute({2, 4, 0, 1, 3})
              .reshape({1, -1, height, width});
        },
        ReferenceGraph::format_stride(block));
  }

  static nlohmann::json add_fill_attribute(nlohmann::json attributes, double fill_value) {
    attributes.update(std::isinf(fill_value) ? nlohmann::json{{"is_lowest", true}}
                                             : nlohmann::json{{"value", fill_value}});
    return attributes;
  }

  /// Adds `total` pixels along each axis, split at random between the two sides.
  Feature add_pad(const Feature& x, int64_t total, double fill_value) {
    const int64_t left = draw(0, total), top = draw(0, total);
    const std::array pad{left, total - left, top, total - top};
    return graph_.add_node(
        "pad", {x}, add_fill_attribute({{"pad", pad}}, fill_value),
        [&](at::TensorList t) { return at::pad(t[0], pad, "constant", fill_value); },
        graph_.make_unique_size_change());
  }

  /// TensorFlow's "SAME" padding, which depends on each image's size.
  Feature add_pad_same(const Feature& x, int64_t kernel, int64_t stride, double fill_value) {
    return graph_.add_node(
        "pad_same", {x},
        add_fill_attribute({{"kernel_size", {kernel, kernel}}, {"stride", {stride, stride}}},
                           fill_value),
        [&](at::TensorList t) {
          const auto compute_total = [&](int64_t size) {
            return std::max<int64_t>(kernel - (size % stride == 0 ? stride : size % stride), 0);
          };
          const int64_t rows = compute_total(t[0].size(2)), columns = compute_total(t[0].size(3));
          return at::pad(t[0], {columns / 2, (columns + 1) / 2, rows / 2, (rows + 1) / 2},
                         "constant", fill_value);
        },
        graph_.make_unique_size_change());
  }

  // Blocks.

  Feature add_direct_conv(const Feature& x) {
    const Feature y = add_activation(graph_.add_conv(x, {7, draw_odd_kernel()}));
    // With a stride above the kernel height, some input rows are never read.
    return graph_.add_conv(y, {draw_channels(), draw_odd_kernel(), draw(2, 3)});
  }

  Feature add_dilated_conv(const Feature& x) {
    const Feature direct = graph_.add_conv(x, {9, {5, 3}, draw(1, 2), draw(2, 3)});
    const Feature winograd = graph_.add_conv(add_activation(direct), {11, {3, 3}, 1, draw(2, 3)});
    return graph_.add_conv(winograd, {11, {3, 3}, 1, 2, 11});
  }

  Feature add_grouped_conv(const Feature& x) {
    const int64_t groups = draw(2, 4);
    const Feature y = add_projection(x, groups * draw_from({1, 3, 9, 16}));
    return add_activation(graph_.add_conv(
        y,
        {groups * draw_from({2, 5, 8}), draw_from<Size>({{1, 1}, {3, 3}}), draw(1, 2), 1, groups}));
  }

  template <int kKernel>
  Feature add_inverted_bottleneck(const Feature& x) {
    const int64_t channels = draw_from({13, 32, 37});
    Feature y = add_projection(x, channels);
    const int64_t first_stride = draw(1, 2);
    for (const int64_t stride : {first_stride, 3 - first_stride})
      y = add_activation(graph_.add_conv(y, {channels, {kKernel, kKernel}, stride, 1, channels}));
    return graph_.add_conv(y, {draw_channels()});
  }

  /// From 32 to 64 channels, fast precision uses int16 Winograd on x86 with VNNI.
  Feature add_winograd_convs(const Feature& x) {
    Feature y = add_projection(x, draw_from({9, 17}));
    for (const int64_t channels : {32, draw_from({13, 67})})
      y = add_activation(graph_.add_conv(y, {channels, {3, 3}}));
    return add_projection(y, draw_channels());
  }

  Feature add_strided_winograd_conv(const Feature& x) {
    const Feature y = add_projection(x, draw_from({16, 32}));
    return add_activation(graph_.add_conv(y, {draw_from({33, 65}), {3, 3}, 2}));
  }

  /// Some output rows read only padding.
  Feature add_conv_with_large_padding(const Feature& x) {
    const int64_t channels = draw_from({5, 16}), kernel = draw(1, 3);
    const Feature y = add_projection(x, channels);
    return graph_.add_conv(y, {.channels = channels,
                               .kernel = {kernel, kernel},
                               .stride = draw(1, 2),
                               .groups = draw_from<int64_t>({1, channels}),
                               .padding = Size{draw(3, 6), draw(0, 2) + kernel / 2}});
  }

  Feature add_residual_before_activation(const Feature& x) {
    const Feature residual = draw_peer(x);
    const Feature y = graph_.add_conv(x, {residual.channels(), draw_odd_kernel()});
    return add_activation(add_binary("add", y, residual));
  }

  Feature add_residual_after_activation(const Feature& x) {
    const int64_t channels = x.channels();
    const Feature y = graph_.add_conv(add_projection(x, channels),
                                      {channels, {3, 3}, 1, 1, draw_from<int64_t>({1, channels})});
    return add_binary("add", add_activation(y), x);
  }

  /// The top-down step of a feature pyramid.
  Feature add_resized_residual(const Feature& x) {
    const Feature coarse = add_downsampling(x);
    const Feature lateral = graph_.add_conv(x, {coarse.channels(), draw_odd_kernel()});
    return add_binary("add", lateral, add_resize_like(coarse, lateral));
  }

  /// A YOLO neck, which `convolve_before_upsampling` turns into a residual of half the size.
  Feature add_upsampled_residual(const Feature& x) {
    const Feature coarse = add_downsampling(x);
    const Feature skip = add_depth_to_space(add_projection(coarse, 4 * draw(3, 5)), 2);
    return add_projection(add_cat({add_upsampling(coarse, 2), skip}), draw_channels());
  }

  Feature add_folded_conv_pads(const Feature& x) {
    const int64_t channels = draw_from({7, 16}), kernel = draw_from({3, 5}), stride = draw(1, 2);
    const Size no_padding{0, 0};
    const Feature padded = add_pad(x, draw(2, 4), 0);
    const Feature first = graph_.add_conv(padded, {channels, {3, 3}, 1, 1, 1, no_padding});
    const Feature second = graph_.add_conv(padded, {channels, {5, 5}, 1, 1, 1, Size{1, 1}});
    const Feature difference = add_binary("sub", first, second);
    return graph_.add_conv(
        add_pad_same(difference, kernel, stride, 0),
        {channels, {kernel, kernel}, stride, 1, draw_from<int64_t>({1, channels}), no_padding});
  }

  Feature add_folded_pool_pads(const Feature& x) {
    const int64_t kernel = draw(2, 3), stride = draw(1, 2);
    const Feature y = add_pool("max_pool2d", add_pad(x, 2, -HUGE_VAL), 3, 1, 0);
    return add_pool("max_pool2d", add_pad_same(y, kernel, stride, -HUGE_VAL), kernel, stride, 0);
  }

  /// Neither a nonzero fill value nor a max pool of zero padding can be folded.
  Feature add_unfolded_pad(const Feature& x) {
    const Feature y = graph_.add_conv(add_pad(x, 1, 0.5), {draw_channels(), draw_odd_kernel()});
    const Feature padded = add_pad_same(y, 3, 2, 0);
    const Feature conv = graph_.add_conv(padded, {draw_channels(), {3, 3}, 2, 1, 1, Size{0, 0}});
    return add_cat({conv, add_pool("max_pool2d", padded, 3, 2, 0)});
  }

  /// YOLO's SPPF: each layer reads one slice of a buffer, and writes the next. In SPP, all read the
  /// first slice, with windows that usually grow.
  Feature add_pool_pyramid(const Feature& x) {
    const int64_t kernel = draw_from({3, 5});
    std::vector levels{add_projection(x, draw_channels())};
    for (int level = 0; level < 3; ++level)
      levels.push_back(add_pool("max_pool2d", levels.back(), kernel, 1, kernel / 2));
    for (const int64_t size : {kernel, kernel + 4, int64_t{draw_from({3, 9, 13})}})
      levels.push_back(add_pool("max_pool2d", levels.front(), size, 1, size / 2));
    return add_projection(add_cat(levels), draw_channels());
  }

  /// The first pool has padding, so it runs eagerly. The others have windows past the image's edge.
  Feature add_average_pools(const Feature& x) {
    const Feature y = add_projection(add_pool("avg_pool2d", x, 3, 1, 1), draw_channels());
    const Feature coarse = add_pool("avg_pool2d", y, 2, 2, 0, /*ceil_mode=*/true);
    return add_pool("max_pool2d", add_upsampling(coarse, 2), 3, 2, 1, /*ceil_mode=*/true);
  }

  /// Upsampling by 3 runs eagerly.
  Feature add_upsampled_conv(const Feature& x) {
    const int64_t factor = draw_from({2, 3, 4, 4});
    const Feature coarse = graph_.add_conv(x, {draw_channels(), {3, 3}, factor});
    return graph_.add_conv(add_upsampling(coarse, factor), {draw_channels(), draw_odd_kernel()});
  }

  /// The fine map is an entire buffer in one pair of shuffles, and a channel slice in the other.
  Feature add_pixel_shuffles(const Feature& x) {
    const int64_t block = draw(2, 3);
    const Feature coarse = graph_.add_conv(x, {block * block * draw(1, 3), {3, 3}, block});
    const Feature round_trip =
        add_space_to_depth(add_unary("leaky_relu", add_depth_to_space(coarse, block)), block);
    const Feature fine = add_depth_to_space(round_trip, block);
    const Feature both = add_cat({add_upsampling(add_projection(coarse, 3), block), fine});
    return add_projection(add_space_to_depth(add_random_slice(both), block), draw_channels());
  }

  /// YOLO's C2f, within another `cat`.
  Feature add_nested_cat(const Feature& x) {
    const int64_t half = draw_from({5, 8, 9});
    const Feature y = add_projection(x, 2 * half);
    const Feature first = add_narrow(y, 0, half), second = add_narrow(y, half, half);
    const Feature inner = add_cat({first, second, add_residual_after_activation(second)});
    const Feature outer =
        add_cat({add_random_slice(draw_peer(x)), inner, add_projection(first, 3)});
    return add_random_slice(add_random_slice(outer));
  }

  Feature add_repeated_cat(const Feature& x) {
    const Feature y = graph_.add_conv(x, {draw(1, 9), draw_odd_kernel()});
    const Feature first = add_cat({y, x, y}), second = add_cat({draw_peer(x), y, add_cat({y})});
    return add_cat({add_projection(first, 6), graph_.add_conv(second, {7, draw_odd_kernel()})});
  }

  Feature add_squeeze_excitation(const Feature& x) {
    const int64_t channels = draw_from({19, 32, 100});
    const Feature y = add_projection(x, channels);
    const Feature hidden = add_projection(add_mean(y), draw_from({5, 64}));
    const Feature logits = graph_.add_conv(hidden, {channels});
    const Feature gate = add_unary(draw_from({"sigmoid", "hardsigmoid"}), logits);
    const Feature gated = add_binary("mul", y, gate);
    return graph_.add_conv(draw(0, 1) == 0 ? gated : add_binary("add", y, gated),
                           {draw_channels()});
  }

  Feature add_constant_arithmetic(const Feature& x) {
    Feature y = x;
    for (const char* op : {"sub", "mul", "add", "div"}) {
      const Feature constant = draw(0, 1) == 0
                                   ? graph_.add_number(0.25 * draw(3, 6))
                                   : graph_.add_weight(at::rand({1, x.channels(), 1, 1}).add(0.5));
      y = add_binary(op, y, constant);
    }
    const Feature divisor = add_binary("add", add_unary("sigmoid", x), graph_.add_number(0.5));
    return add_binary("div", add_binary("sub", y, add_mean(y)), divisor);
  }

  Feature add_unfused_activations(const Feature& x) {
    const Feature y = graph_.add_conv(x, {draw_channels()});
    std::vector branches{graph_.add_node("clamp", {y}, {{"min", -0.5}, {"max", 1.5}},
                                         [](at::TensorList t) { return t[0].clamp(-0.5, 1.5); })};
    // relu6 needs values above 6, and hardswish values outside [-3, 3].
    const Feature scaled = add_binary("mul", y, graph_.add_number(4));
    for (const char* op :
         {"relu", "relu6", "hardswish", "silu", "gelu", "sigmoid", "hardsigmoid", "leaky_relu"}) {
      branches.push_back(add_unary(op, scaled));
    }
    return graph_.add_conv(add_cat(branches), {draw_channels()});
  }

  /// No Layer implements tanh, so slices and entire buffers cross a subgraph's boundary.
  Feature add_eager_operator(const Feature& x) {
    const Feature y = add_projection(x, draw_channels()), slice = add_random_slice(y);
    const Feature eager = add_unary("tanh", slice);
    return add_cat({add_binary("mul", eager, slice), add_random_slice(eager), y});
  }

  /// Several convolutions share one quantized input, which may also be the subgraph's input.
  Feature add_shared_wide_input(const Feature& x) {
    Feature wide = add_projection(add_downsampling(x), draw_from({96, 128, 133, 160}));
    if (draw(0, 2) == 0) wide = add_unary("tanh", wide);
    const Feature first = add_projection(wide, 64);
    const Feature second = graph_.add_conv(wide, {67, {3, 1}, 1, draw(1, 2)});
    const Feature from_slice = add_projection(add_narrow(wide, 0, 96), 64);
    const Feature depthwise =
        graph_.add_conv(wide, {wide.channels(), {3, 3}, 1, 1, wide.channels()});
    const Feature sum = add_binary("add", graph_.add_conv(depthwise, {64}), from_slice);
    const Feature strided =
        graph_.add_conv(add_pad(add_cat({first, second}), 2, 0), {64, {2, 2}, 2, 1, 1, Size{0, 0}});
    graph_.add_output(add_projection(strided, 3));
    return add_projection(sum, draw_channels());
  }

  /// A quantized pixel of over 512 channels has several K slices, each with its own scale.
  Feature add_multi_slice_input(const Feature& x) {
    const Feature wide = add_projection(add_downsampling(x), draw_from({515, 544}));
    const Feature first = add_projection(wide, 64), second = graph_.add_conv(wide, {65});
    return add_projection(add_cat({first, second}), draw_channels());
  }

  int seed_;
  std::mt19937 engine_;
  size_t activation_count_ = 0;
  ReferenceGraph graph_;
  std::vector<Feature> features_;  // the result of each block
};

}  // namespace

ReferenceGraph make_random_graph(int seed, const ImageBatch& input) {
  return RandomGraphGenerator(seed).generate(input);
}

}  // namespace nopad::detection
