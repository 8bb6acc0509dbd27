// Compares the SIMD kernels with ATen in float64, on channel counts that leave a partial vector.
#include <ATen/Context.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/grid_sampler.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/upsample_bilinear2d.h>
#include <gtest/gtest.h>

#include <nopad/ops/attention.h>
#include <nopad/ops/layers.h>
#include <nopad/ops/layers/layer_norm/layer_norm.h>
#include <nopad/ops/nms.h>
#include <nopad/ops/roi.h>
#include <nopad/ops/statistics.h>

#include "../support/comparisons.h"

namespace nopad {
namespace {

class VectorKernels : public testing::Test {
 protected:
  void SetUp() override {
    at::manual_seed(0);
    features_ = make_random_features(Layout({{6, 8}, {2, 4}}), 39);
  }

  /// Compares the float32 output and gradient of `function` with the float64 ones of `reference`.
  template <typename Function, typename Reference>
  static void expect_matches_reference(const at::Tensor& leaf, const Function& function,
                                       const Reference& reference) {
    const at::Tensor leaf32 = leaf.clone().requires_grad_(),
                     leaf64 = leaf.to(at::kDouble).requires_grad_();
    const at::Tensor actual = function(leaf32), expected = reference(leaf64),
                     grad_output = at::randn(actual.sizes());
    actual.backward(grad_output);
    expected.backward(grad_output.to(at::kDouble));
    EXPECT_LT(compute_relative_error(actual, expected), 3e-6);
    EXPECT_LT(compute_relative_error(leaf32.grad(), leaf64.grad()), 3e-6);
  }

  template <typename Function, typename DenseLayer>
  void expect_matches_dense_layer(const Function& function, const DenseLayer& dense) const {
    expect_matches_reference(
        features_.values(),
        [&](const at::Tensor& values) { return function(features_.with_values(values)).values(); },
        [&](const at::Tensor& values) {
          return apply_per_image(features_.with_values(values), dense);
        });
  }

  ImageBatch features_ = ImageBatch::from_list({});
};

TEST_F(VectorKernels, ConvAndItsGradientsMatchAten) {
  for (const auto& [kernel, groups] : {std::pair{1, 1}, {3, 1}, {3, 39}}) {
    const at::Tensor weight = at::randn({39, 39 / groups, kernel, kernel});
    const int64_t pad = kernel / 2;
    const ops::ConvOptions options{.padding = {pad, pad}, .groups = groups};
    const auto make_dense_conv = [&](const at::Tensor& filter) {
      return [&options, filter](const at::Tensor& image) {
        return at::conv2d(image, filter.to(at::kDouble), {}, 1, options.padding.width, 1,
                          options.groups);
      };
    };
    expect_matches_dense_layer(
        [&](const ImageBatch& input) { return ops::conv2d(input, weight, {}, options); },
        make_dense_conv(weight));
    expect_matches_reference(
        weight,
        [&](const at::Tensor& filter) {
          return ops::conv2d(features_, filter, {}, options).values();
        },
        [&](const at::Tensor& filter) {
          return apply_per_image(features_, make_dense_conv(filter));
        });
  }
}

TEST_F(VectorKernels, PoolingAndResizeMatchAten) {
  const ops::Window window{.kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}};
  expect_matches_dense_layer(
      [&](const ImageBatch& input) { return ops::max_pool2d(input, window); },
      [](const at::Tensor& image) { return at::max_pool2d(image, 3, 2, 1); });
  expect_matches_dense_layer(
      [&](const ImageBatch& input) { return ops::avg_pool2d(input, window); },
      [](const at::Tensor& image) { return at::avg_pool2d(image, 3, 2, 1); });
  expect_matches_dense_layer(
      [](const ImageBatch& input) {
        return ops::resize(input, Layout({{5, 9}, {5, 9}}), "bilinear");
      },
      [](const at::Tensor& image) { return at::upsample_bilinear2d(image, {5, 9}, false); });
}

TEST_F(VectorKernels, GroupAndLayerNormMatchAten) {
  const ops::NormOptions options{at::randn({39}), at::randn({39}), 1e-5};
  const at::Tensor weight = options.weight.value_or(at::Tensor()).to(at::kDouble),
                   bias = options.bias.value_or(at::Tensor()).to(at::kDouble);
  expect_matches_dense_layer(
      [&](const ImageBatch& input) { return ops::group_norm(input, 3, options); },
      [&](const at::Tensor& image) { return at::group_norm(image.contiguous(), 3, weight, bias); });
  EXPECT_LT(
      compute_relative_error(apply_layer_norm(features_.values(), options),
                             at::layer_norm(features_.values().to(at::kDouble), 39, weight, bias)),
      3e-7);
}

TEST_F(VectorKernels, AttentionMatchesAten) {
  const auto function = [](const at::Tensor& qkv) {
    const auto get_tokens = [&](int64_t index) { return TokenBatch(qkv[index], {0, 70}); };
    return ops::attention(get_tokens(0), get_tokens(1), get_tokens(2), {.heads = 2}).values();
  };
  expect_matches_reference(at::randn({3, 70, 22}), function, [](const at::Tensor& qkv) {
    const at::Tensor heads = qkv.unflatten(2, {2, 11}).transpose(1, 2);
    const at::Tensor probabilities = heads[0].matmul(heads[1].mT()).div(std::sqrt(11)).softmax(2);
    return probabilities.matmul(heads[2]).transpose(0, 1).flatten(1);
  });
}

TEST_F(VectorKernels, DeformableAttentionMatchesGridSampler) {
  const at::Tensor locations = at::rand({5, 1, 3, 2}).mul(1.2).sub(0.1),
                   weights = at::rand({5, 1, 3});
  const auto function = [&](const at::Tensor& values) {
    return ops::deformable_attention({values, {0, 48}}, Layout({{6, 8}}), {locations, {0, 5}},
                                     weights, 3)
        .values();
  };
  expect_matches_reference(at::randn({48, 39}), function, [&](const at::Tensor& values) {
    const at::Tensor grid = locations.transpose(0, 1).to(at::kDouble).mul(2).sub(1);
    const at::Tensor samples =
        at::grid_sampler(values.t().reshape({1, 39, 6, 8}), grid, 0, 0, false);
    return samples[0].mul(weights.squeeze(1)).sum(2).t();
  });
}

TEST_F(VectorKernels, RoiAlignOnIntegerBinsMatchesAvgPool) {
  const BoxBatch boxes(at::tensor({0.F, 0.F, 8.F, 6.F}).view({1, 4}), {0, 1, 1});
  const auto function = [&](const at::Tensor& values) {
    return ops::roi_align(features_.with_values(values), boxes, {3, 4}, 1, {.aligned = true});
  };
  const auto reference_means = [&](const at::Tensor& values) {
    return at::avg_pool2d(features_.with_values(values)[0].unsqueeze(0).to(at::kDouble), 2);
  };
  expect_matches_reference(features_.values(), function, reference_means);
  const at::Tensor half_values = features_.values().to(at::kHalf);
  EXPECT_LT(compute_relative_error(function(half_values), reference_means(half_values)), 3e-4);
}

TEST_F(VectorKernels, NmsMatchesGreedyReference) {
  // Two 10x10 boxes with equal y have an IoU above 0.5 if their x differs by less than 10 / 3.
  const at::Tensor starts = at::rand({200, 1}).mul(300), scores = at::rand({200});
  const at::Tensor boxes =
      starts.mul(at::tensor({1.F, 0.F, 1.F, 0.F})).add(at::tensor({0.F, 0.F, 10.F, 10.F}));
  const at::Tensor order = scores.argsort(0, /*descending=*/true);
  const float* start = starts.const_data_ptr<float>();
  std::vector<int64_t> kept;
  for (const int64_t row : c10::IntArrayRef(order.const_data_ptr<int64_t>(), 200)) {
    if (std::ranges::none_of(kept, [&](int64_t kept_row) {
          return std::abs(start[kept_row] - start[row]) < 10.F / 3;
        }))
      kept.push_back(row);
  }
  EXPECT_TRUE(ops::nms({boxes, {0, 200}}, scores, 0.5).rows.equal(at::tensor(kept)));
}

}  // namespace
}  // namespace nopad
