// Compares the sliding-window kernels, emulated on the host, with ATen in float64.
#include <ATen/Context.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/pixel_shuffle.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/upsample_nearest2d.h>
#include <gtest/gtest.h>

#include <random>

#include <nopad/ops/layers/sliding_window/self_check.h>
#include <nopad/ops/layers/sliding_window/sliding_window.h>
#include <nopad/ops/runtime/per_image.h>

#include "runner.h"
#include "tensor_core.h"

namespace nopad {
namespace {

using host::ScheduleOrder;

constexpr std::array kDtypes{at::kFloat, at::kHalf, at::kBFloat16};
constexpr double kUnwritten = 77;

at::Tensor activate(const at::Tensor& x, Activation activation) {
  const std::array results{x, x.relu(), x.clamp(0, 6), at::hardswish(x), at::silu(x), at::gelu(x)};
  return results.at(std::to_underlying(activation));
}

/// The parameter is the seed.
class SlidingWindowTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    at::manual_seed(GetParam());
    host::runner_options().order = static_cast<ScheduleOrder>(GetParam() % 3);
  }
  void TearDown() override { host::runner_options() = {}; }

  int64_t draw(int64_t min, int64_t max) {
    return std::uniform_int_distribution(min, max)(generator_);
  }
  Size draw_size(int64_t min, int64_t max) { return {draw(min, max), draw(min, max)}; }
  at::ScalarType draw_dtype() { return kDtypes.at(draw(0, 2)); }
  /// Two of three channel counts and offsets allow vector loads.
  int64_t draw_channels(int64_t min, int64_t max) {
    return round_up(draw(min, max), draw(0, 2) == 0 ? 1 : 8);
  }

  Layout draw_layout(Size min_size, int64_t multiple = 1) {
    std::vector<Size> sizes{min_size};
    for (int64_t count = draw(1, 4); count > 0; --count)
      sizes.push_back(
          {min_size.height + multiple * draw(0, 9), min_size.width + multiple * draw(0, 9)});
    std::ranges::shuffle(sizes, generator_);
    return Layout(std::move(sizes));
  }

  /// Returns a channel slice of a wider matrix, which is filled with `fill`.
  ImageBatch make_slice(const Layout& layout, int64_t channels, at::ScalarType dtype, double fill) {
    const bool is_aligned = draw(0, 3) > 0;
    const int64_t first = is_aligned ? 8 * draw(0, 1) : draw(0, 9);
    const int64_t stride =
        is_aligned ? round_up(first + channels, 8) : first + channels + draw(0, 1);
    return {at::full({layout.pixels(), stride}, fill, dtype).narrow(1, first, channels), layout};
  }

  ImageBatch make_input(const Layout& layout, int64_t channels, at::ScalarType dtype) {
    ImageBatch batch = make_slice(layout, channels, dtype, NAN);
    batch.values().copy_(at::randn({layout.pixels(), channels}));
    return batch;
  }

  /// Runs `kernel` into a slice, and compares that with the [1, C, H, W] images of `expected`.
  /// `operand_error` bounds the error that is not due to rounding the output.
  void expect_matches(const WindowKernel& kernel, const ImageBatch& input,
                      std::vector<at::Tensor> expected_images, const ConvEpilogue& epilogue = {},
                      double operand_error = 2e-5) {
    for (at::Tensor& image : expected_images) image = image[0];
    const ImageBatch expected = ImageBatch::from_list(expected_images);
    const at::ScalarType dtype = draw_dtype();
    const ImageBatch output = make_slice(expected.layout(), expected.channels(), dtype, kUnwritten);
    kernel.run(input, output, epilogue, GetParam() / 3 % 3);
    const at::Tensor& values = output.values();
    const double output_error = dtype == at::kFloat ? 1e-6 : dtype == at::kHalf ? 0x1p-11 : 0x1p-8;
    EXPECT_TRUE(
        values.to(at::kDouble).allclose(expected.values(), output_error, operand_error, true))
        << "the error is up to " << values.sub(expected.values()).abs().max().item<double>();
    values.fill_(kUnwritten);
    const at::Tensor buffer = values.as_strided({values.size(0) * values.stride(0)}, {1}, 0);
    EXPECT_TRUE(buffer.eq(kUnwritten).all().item<bool>()) << "the kernel wrote outside its slice";
  }

  void check_random_conv(bool is_depthwise) {
    const at::ScalarType dtype = kDtypes.at(GetParam() / 9 % 3);
    const bool is_pointwise = draw(0, 3) == 0;
    const int64_t input_channels = draw_channels(1, is_pointwise ? 300 : 40);
    const int64_t output_channels = is_depthwise ? input_channels : draw_channels(2, 150);
    const Size kernel = is_pointwise ? Size{1, 1} : draw_size(1, 4);
    ops::ConvOptions options{.groups = is_depthwise ? input_channels : 1};
    if (!is_pointwise)
      options = {draw_size(1, 2), draw_size(0, 3), draw_size(1, 2), options.groups};
    const Layout layout = draw_layout(
        {std::max<int64_t>(
             (kernel.height - 1) * options.dilation.height + 1 - 2 * options.padding.height, 1),
         std::max<int64_t>(
             (kernel.width - 1) * options.dilation.width + 1 - 2 * options.padding.width, 1)});
    const int64_t fan_in = input_channels / options.groups;
    const at::Tensor weight = at::randn({output_channels, fan_in, kernel.height, kernel.width})
                                  .div(std::sqrt(fan_in * kernel.pixels()))
                                  .to(dtype);
    const auto bias = draw(0, 3) == 0 ? std::nullopt : std::optional(at::randn({output_channels}));
    const ImageBatch input = make_input(layout, input_channels, dtype);
    const Layout output_layout = infer_conv_layout(layout, weight.sizes(), options);

    ConvEpilogue epilogue{{}, static_cast<Activation>(draw(0, 5)), draw(0, 1) == 0};
    if (const int64_t factor = draw(0, 2)) {
      std::vector<Size> sizes = output_layout.sizes();
      for (Size& size : sizes) size = {ceil_div(size.height, factor), ceil_div(size.width, factor)};
      epilogue.residual = make_input(Layout(sizes), output_channels, draw_dtype());
    }
    std::vector<at::Tensor> expected;
    for (int64_t i = 0; i < layout.size(); ++i) {
      at::Tensor sums = at::conv2d(input[i].to(at::kDouble).unsqueeze(0), weight.to(at::kDouble),
                                   {}, to_int_array(options.stride), to_int_array(options.padding),
                                   to_int_array(options.dilation), options.groups);
      if (bias) sums = sums.add(bias->view({-1, 1, 1}));
      const at::Tensor residual =
          epilogue.residual
              ? at::upsample_nearest2d((*epilogue.residual)[i].to(at::kDouble).unsqueeze(0),
                                       sums.sizes().slice(2))
              : sums.new_zeros({1});
      expected.push_back(epilogue.residual_after_activation
                             ? activate(sums, epilogue.activation).add(residual)
                             : activate(sums.add(residual), epilogue.activation));
    }
    // TF32 rounds both factors to 11 bits, and the sums have a variance of 1.
    const bool uses_tf32 = dtype == at::kFloat && !is_depthwise;
    expect_matches({weight, bias, options, at::dtype(dtype)}, input, expected, epilogue,
                   uses_tf32 ? 6 * 0x1p-11 : 2e-5);
  }

  static std::vector<at::Tensor> map_to_float64(const ImageBatch& input, const auto& function) {
    std::vector<at::Tensor> results;
    for (const at::Tensor& image : input.unbind())
      results.push_back(function(image.to(at::kDouble).unsqueeze(0)));
    return results;
  }

 private:
  std::mt19937 generator_{static_cast<unsigned>(GetParam())};
};

TEST_P(SlidingWindowTest, ImplicitGemmMatchesFloat64WithoutBankConflicts) {
  const int64_t conflict_count = host::get_bank_conflict_count();
  check_random_conv(/*is_depthwise=*/false);
  EXPECT_EQ(host::get_bank_conflict_count(), conflict_count);
}

TEST_P(SlidingWindowTest, DepthwiseConvMatchesFloat64) { check_random_conv(/*is_depthwise=*/true); }

TEST_P(SlidingWindowTest, PoolsMatchFloat64AndPropagateNan) {
  ops::Window window{
      .kernel = draw_size(1, 5), .stride = draw_size(1, 3), .ceil_mode = draw(0, 1) == 0};
  const ImageBatch input =
      make_input(draw_layout(window.kernel), draw_channels(1, 300), draw_dtype());
  input.values()[1][0].fill_(NAN);
  const auto kernel = to_int_array(window.kernel), stride = to_int_array(window.stride);
  expect_matches({WindowOp::kAveragePool, window}, input,
                 map_to_float64(input, [&](const at::Tensor& image) {
                   return at::avg_pool2d(image, kernel, stride, 0, window.ceil_mode);
                 }));
  window.padding = {draw(0, window.kernel.height / 2), draw(0, window.kernel.width / 2)};
  expect_matches({WindowOp::kMaxPool, window}, input,
                 map_to_float64(input, [&](const at::Tensor& image) {
                   return at::max_pool2d(image, kernel, stride, to_int_array(window.padding), 1,
                                         window.ceil_mode);
                 }));
}

TEST_P(SlidingWindowTest, UpsamplingAndShufflesMovePixelsLikeAten) {
  const int64_t factor = draw(1, 3), channels = draw_channels(1, 30);
  const ops::Window window{.stride = {factor, factor}};
  const ImageBatch coarse =
      make_input(draw_layout({1, 1}), channels * factor * factor, draw_dtype());
  expect_matches(
      {WindowOp::kUpsample, window}, coarse, map_to_float64(coarse, [&](const at::Tensor& image) {
        return at::upsample_nearest2d(image, {factor * image.size(2), factor * image.size(3)});
      }));
  // In ATen's pixel_shuffle, the position within a block varies faster than the channel.
  std::vector<at::Tensor> fine_images = map_to_float64(coarse, [&](const at::Tensor& image) {
    return at::pixel_shuffle(image.unflatten(1, {-1, channels}).transpose(1, 2).flatten(1, 2),
                             factor);
  });
  expect_matches({WindowOp::kDepthToSpace, window}, coarse, fine_images);
  for (at::Tensor& image : fine_images) image = image[0].to(at::kFloat);
  expect_matches({WindowOp::kSpaceToDepth, window}, ImageBatch::from_list(fine_images),
                 map_to_float64(coarse, std::identity()));
}

// The seeds cover each combination of a schedule order, a tile and an operand dtype.
INSTANTIATE_TEST_SUITE_P(Seeds, SlidingWindowTest, testing::Range(0, 27));

TEST(ImplicitGemmTest, BitsDependOnNeitherTileNorBatchNorAlignment) {
  at::manual_seed(0);
  const Layout layout({{9, 7}, {1, 1}, {12, 11}});
  const at::Tensor weight = at::randn({72, 24, 3, 3});
  for (const at::ScalarType dtype : kDtypes) {
    const WindowKernel kernel(weight, {}, {.padding = {1, 1}}, at::dtype(dtype));
    const auto convolve = [&](const ImageBatch& input, int tile_index) {
      ImageBatch output = input.with_values(at::full({input.layout().pixels(), 72}, NAN));
      kernel.run(input, output, {}, tile_index);
      return output;
    };
    const ImageBatch unaligned(at::randn({layout.pixels(), 25}, dtype).slice(1, 1), layout);
    const ImageBatch input = unaligned.with_values(unaligned.values().contiguous());
    const ImageBatch expected = convolve(unaligned, 0);
    for (const int tile_index : {0, 1, 2})
      EXPECT_TRUE(convolve(input, tile_index).values().equal(expected.values()));
    EXPECT_TRUE(convolve(ImageBatch::from_list({input[2]}), 0)[0].equal(expected[2]));
  }
}

bool gemm_matches_torch_with(host::RunnerOptions options) {
  options.max_blocks = 1;  // One block computes several tiles.
  host::runner_options() = options;
  const bool matches = matches_torch(WindowOp::kConv, c10::kCPU, at::kBFloat16);
  host::runner_options() = {};
  return matches;
}

TEST(SelfCheckTest, PassesForEveryKernelAndDtype) {
  for (int op = 0; op <= std::to_underlying(WindowOp::kDepthToSpace); ++op) {
    for (const at::ScalarType dtype : kDtypes)
      EXPECT_TRUE(matches_torch(static_cast<WindowOp>(op), c10::kCPU, dtype)) << op << ' ' << dtype;
  }
}

TEST(SelfCheckTest, DetectsRemovedWait) {
  EXPECT_FALSE(gemm_matches_torch_with({.skips_async_waits = true}));
}

TEST(SelfCheckTest, DetectsWrongSwizzle) {
  EXPECT_FALSE(gemm_matches_torch_with({.matrix_address_mask = kGemmRowBytes}));
}

/// Without its first barrier, the kernel reads invalid addresses, which also ends the process.
[[noreturn]] void exit_with_check_result(int skipped_barrier) {
  for (const ScheduleOrder order : {ScheduleOrder::kAscending, ScheduleOrder::kDescending}) {
    if (!gemm_matches_torch_with({.order = order, .skipped_barrier = skipped_barrier}))
      std::_Exit(1);
  }
  std::_Exit(0);
}

TEST(SelfCheckDeathTest, DetectsEachRemovedBarrier) {
  constexpr int kBarrierCount = 5;
  for (int barrier = 0; barrier < kBarrierCount; ++barrier)
    EXPECT_DEATH(exit_with_check_result(barrier), "") << "barrier " << barrier;
  EXPECT_EXIT(exit_with_check_result(kBarrierCount), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace nopad
