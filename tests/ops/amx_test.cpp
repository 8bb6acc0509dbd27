// Tests the AMX convolution kernels, natively or with emulated instructions.
#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/silu.h>
#include <gtest/gtest.h>

#include <nopad/ops/layers/conv/packed_conv.h>

#include "../support/amx_emulator.h"
#include "../support/comparisons.h"

namespace nopad {
namespace {

struct AmxConvShape {
  int64_t input_channels, output_channels, kernel, stride;
};

class AmxConvTest : public testing::TestWithParam<AmxConvShape> {
 protected:
  void SetUp() override {
    // On a processor with AMX, get_cpu_features also requests Linux's permission to use it.
    if (!get_cpu_features().vnni || at::get_cpu_capability() != "AVX512")
      GTEST_SKIP() << "the AMX kernels also need AVX-512 VNNI";
    at::manual_seed(0);
    const auto [input_channels, output_channels, kernel, stride] = GetParam();
    options_ = {.stride = {stride, stride}, .padding = {kernel / 2, kernel / 2}};
    weight_ = at::randn({output_channels, input_channels, kernel, kernel})
                  .div(std::sqrt(input_channels) * kernel);
    bias_ = at::randn({output_channels});
    images_ = {at::randn({input_channels, 9, 11}), at::randn({input_channels, 1, 2})};
  }

  ImageBatch run_conv(Precision precision, bool has_amx) const {
    const AmxEmulator emulator;
    const PackedConv layer(weight_, bias_, options_,
                           {precision, CpuFeatures{.vnni = true, .amx = has_amx}});
    return layer(ImageBatch::from_list(images_), {.residual = {}, .activation = Activation::kSilu});
  }

  double compute_error(const ImageBatch& actual) const {
    return compute_relative_error(
        actual.values(),
        apply_per_image(ImageBatch::from_list(images_), [&](const at::Tensor& image) {
          return at::silu(at::conv2d(image, weight_.to(at::kDouble), bias_.to(at::kDouble),
                                     options_.stride.width, options_.padding.width));
        }));
  }

  ops::ConvOptions options_;
  at::Tensor weight_, bias_;
  std::vector<at::Tensor> images_;
};

TEST_P(AmxConvTest, Int8MatchesVnniBitwise) {
  const ImageBatch actual = run_conv(Precision::kInt8, /*has_amx=*/true);
  EXPECT_GT(compute_error(actual), 4e-3);
  EXPECT_LT(compute_error(actual), 1.2e-2);
  // With 520 input channels, the two kernels split K into different slices.
  if (GetParam().input_channels != 520) {
    EXPECT_TRUE(actual.values().equal(run_conv(Precision::kInt8, false).values()));
  }
}

// The bfloat16 kernels are verified on a real Xeon, so this test also validates the emulator.
TEST_P(AmxConvTest, Bfloat16ErrorIsInExpectedRange) {
  if (!__builtin_cpu_supports("avx512bf16"))
    GTEST_SKIP() << "the conversion to bfloat16 needs AVX512-BF16";
  const double error = compute_error(run_conv(Precision::kFast, true));
  EXPECT_GT(error, 1e-3);
  EXPECT_LT(error, 2.5e-3);
}

INSTANTIATE_TEST_SUITE_P(Layers, AmxConvTest,
                         testing::Values(AmxConvShape{64, 64, 1, 1}, AmxConvShape{99, 43, 1, 1},
                                         AmxConvShape{1024, 80, 1, 2}, AmxConvShape{520, 530, 1, 1},
                                         AmxConvShape{32, 48, 3, 2}, AmxConvShape{20, 24, 5, 1}));

}  // namespace
}  // namespace nopad
