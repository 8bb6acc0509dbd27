// Compares PackedConv, in each precision and kernel of this processor, with ATen in float64. These
// tests also run where pytest cannot, such as under qemu.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/silu.h>
#include <gtest/gtest.h>

#include <nopad/ops/layers/conv/packed_conv.h>
#include <nopad/ops/runtime/parallel.h>

#include "../support/comparisons.h"

namespace nopad {
namespace {

struct LayerShape {
  int64_t input_channels, output_channels, kernel = 1, stride = 1, dilation = 1, groups = 1;
};

/// The parameters are the precision, and whether Arm's MMLA instructions may be used.
class ConvPrecisionTest : public testing::TestWithParam<std::tuple<Precision, bool>> {
 protected:
  void SetUp() override {
    at::manual_seed(0);
    if (std::get<1>(GetParam())) return;
    if (!cpu_features_.bf16 && !cpu_features_.i8mm) GTEST_SKIP() << "this CPU has no MMLA";
    cpu_features_.bf16 = cpu_features_.i8mm = false;
  }

  static Precision precision() { return std::get<0>(GetParam()); }

  /// Returns the relative error bound. For kFast it is the error of a bfloat16 convolution.
  static double get_max_error() {
    if (precision() == Precision::kExact) return 3e-6;
    return precision() == Precision::kFast ? 2.8e-3 : 1.5e-2;
  }

  void init_layer(const LayerShape& layer) {
    const int64_t padding = layer.kernel / 2 * layer.dilation;
    options_ = {{layer.stride, layer.stride},
                {padding, padding},
                {layer.dilation, layer.dilation},
                layer.groups};
    weight_ = at::randn(
        {layer.output_channels, layer.input_channels / layer.groups, layer.kernel, layer.kernel});
  }

  ImageBatch run_conv(const ImageBatch& input, const ConvEpilogue& epilogue = {}) const {
    return PackedConv::with_preferred_input(weight_, bias_, options_, {precision(), cpu_features_})(
        input, epilogue);
  }

  double compute_error(const ImageBatch& input) const {
    return compute_relative_error(
        run_conv(input).values(), apply_per_image(input, [&](const at::Tensor& image) {
          return at::conv2d(image, weight_.to(at::kDouble), {}, options_.stride.width,
                            options_.padding.width, options_.dilation.width, options_.groups);
        }));
  }

  CpuFeatures cpu_features_ = get_cpu_features();
  ops::ConvOptions options_;
  at::Tensor weight_;
  std::optional<at::Tensor> bias_;
};

TEST_P(ConvPrecisionTest, ErrorIsWithinBoundForAllLayerShapes) {
  for (const LayerShape& layer : std::initializer_list<LayerShape>{{64, 64},
                                                                   {99, 43},
                                                                   {33, 26},
                                                                   {64, 36},
                                                                   {128, 32, 3, 2},
                                                                   {37, 540},
                                                                   {1030, 36, 1, 2},
                                                                   {3, 32, 7, 2},
                                                                   {5, 3, 3},
                                                                   {17, 67, 3},
                                                                   {16, 36, 3, 2},
                                                                   {20, 28, 3, 2},
                                                                   {12, 25, 3, 1, 2},
                                                                   {18, 24, 2},
                                                                   {48, 48, 3, 1, 1, 6},
                                                                   {22, 22, 3, 1, 1, 22},
                                                                   {9, 9, 5, 2, 1, 9}}) {
    init_layer(layer);
    EXPECT_LT(compute_error(
                  make_random_features(Layout({{3, 13}, {1, 1}, {5, 2}}), layer.input_channels)),
              get_max_error())
        << layer.input_channels << " to " << layer.output_channels << " channels";
  }
}

TEST_P(ConvPrecisionTest, ErrorMagnitudeMatchesRequestedPrecision) {
  if (!cpu_features_.vnni && !cpu_features_.dotprod)
    GTEST_SKIP() << "every precision may use float32 on this processor";
  init_layer({96, 64});
  const double error = compute_error(make_random_features(Layout({{4, 5}}), 96));
  EXPECT_EQ(error > 1e-5, precision() != Precision::kExact);
  EXPECT_EQ(error > 5e-3, precision() == Precision::kInt8);
}

TEST_P(ConvPrecisionTest, IsAccurateOnZeroAndExtremeInputs) {
  init_layer({112, 64});
  for (const int exponent : {-100, -30, 30, 100}) {
    const ImageBatch input = make_random_features(Layout({{2, 7}}), 112);
    input.values().mul_(std::ldexp(1, exponent)).slice(0, 0, 14, 3).zero_();
    EXPECT_LT(compute_error(input), get_max_error()) << exponent;
    EXPECT_FALSE(run_conv(input).values().slice(0, 0, 14, 3).any().item<bool>()) << exponent;
  }
}

TEST_P(ConvPrecisionTest, IsAccurateWithOutlierChannel) {
  init_layer({96, 64});
  const ImageBatch input = make_random_features(Layout({{4, 5}}), 96);
  input.values().select(1, 7).mul_(1e6);
  weight_.select(1, 7).div_(1e6);
  EXPECT_LT(compute_error(input), get_max_error());
}

TEST_P(ConvPrecisionTest, DoesNotSaturateWhenInputIsParallelToWeights) {
  for (const int64_t channels : {512, 513, 2050}) {
    const at::Tensor signs = at::randn({1, channels}).sign();
    const at::Tensor rows = at::cat({signs, -signs, signs.abs(), -signs.abs()});
    weight_ = rows.repeat({16, 1}).view({64, channels, 1, 1});
    EXPECT_LT(compute_error({rows, Layout({{2, 2}})}), get_max_error()) << channels;
  }
}

TEST_P(ConvPrecisionTest, PropagatesNonFiniteInputOnlyToItsPixel) {
  init_layer({99, 64});
  for (const float value : {NAN, -NAN, INFINITY, -INFINITY}) {
    for (int64_t pixel = 0; pixel < 6; ++pixel) {
      const ImageBatch input = make_random_features(Layout({{1, 7}}), 99);
      input.values()[pixel][98 - 19 * pixel] = value;
      const at::Tensor is_finite = run_conv(input).values().isfinite();
      EXPECT_FALSE(is_finite[pixel].any().item<bool>()) << value;
      EXPECT_EQ(is_finite.sum().item<int64_t>(), 6 * 64) << value;
    }
  }
}

TEST_P(ConvPrecisionTest, IsBitwiseInvariantToBatchAndThreadCount) {
  for (const LayerShape& layer :
       std::initializer_list<LayerShape>{{140, 70}, {16, 64, 3}, {16, 32, 3, 2}}) {
    init_layer(layer);
    const ImageBatch input = make_random_features(Layout({{1, 5}, {9, 11}}), layer.input_channels);
    input[0].mul_(1e6);
    const auto run_with_threads = [&](int thread_count, const ImageBatch& images) {
      const ThreadCountScope scope(thread_count);
      return run_conv(images, {.residual = {}, .activation = Activation::kSilu});
    };
    const at::Tensor expected = run_with_threads(1, ImageBatch::from_list({input[1]}))[0];
    EXPECT_TRUE(run_with_threads(3, input)[1].equal(expected));
  }
}

TEST_P(ConvPrecisionTest, FusedEpilogueMatchesUnfused) {
  init_layer({99, 67});
  weight_.div_(4);
  bias_ = at::randn({67});
  const ImageBatch input = make_random_features(Layout({{2, 5}}), 99),
                   residual = make_random_features(input.layout(), 67);
  residual.values()[3][5] = NAN;
  const at::Tensor pre_activation = run_conv(input).values().add(residual.values()).to(at::kDouble);
  for (const auto& [activation, expected] :
       {std::pair{Activation::kRelu, pre_activation.relu()},
        {Activation::kRelu6, pre_activation.clamp(0, 6)},
        {Activation::kHardswish, at::hardswish(pre_activation)},
        {Activation::kSilu, at::silu(pre_activation)},
        {Activation::kGelu, at::gelu(pre_activation)}}) {
    const at::Tensor actual = run_conv(input, {residual, activation}).values().to(at::kDouble);
    EXPECT_TRUE(actual.allclose(expected, 5e-7, 5e-7, /*equal_nan=*/true));
  }
}

INSTANTIATE_TEST_SUITE_P(Precisions, ConvPrecisionTest,
                         testing::Values(std::tuple{Precision::kExact, true},
                                         std::tuple{Precision::kFast, true},
                                         std::tuple{Precision::kFast, false},
                                         std::tuple{Precision::kInt8, true},
                                         std::tuple{Precision::kInt8, false}));

}  // namespace
}  // namespace nopad
