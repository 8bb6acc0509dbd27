// Compares every CUDA kernel, emulated on the host (see runner.h), with its CPU counterpart.
#include <ATen/Context.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <functional>

#include <nopad/detection/detector.h>
#include <nopad/nested/segments.h>
#include <nopad/ops/layers.h>
#include <nopad/ops/pipeline.h>
#include <nopad/ops/roi.h>
#include <nopad/ops/runtime/workspace.h>

#include "runner.h"

namespace nopad {
namespace {

using host::ScheduleOrder;
using Results = std::vector<at::Tensor>;

constexpr std::array kOrders{ScheduleOrder::kAscending, ScheduleOrder::kDescending,
                             ScheduleOrder::kShuffled};
constexpr std::array kFloatDtypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};

Results run_with_options(const host::RunnerOptions& options,
                         const std::function<Results()>& compute) {
  at::manual_seed(0);
  host::runner_options() = options;
  Results results = compute();
  host::runner_options() = {};
  return results;
}

bool is_close(const at::Tensor& actual, const at::Tensor& expected) {
  if (!expected.is_floating_point()) return actual.equal(expected);
  // The summation order differs, which can change a 16-bit result by one ulp.
  double tolerance = 1.0 / 128;
  if (expected.element_size() == 4) tolerance = 1e-5;
  if (expected.element_size() == 8) tolerance = 1e-12;
  return actual.sizes() == expected.sizes() &&
         at::allclose(actual.to(at::kDouble), expected.to(at::kDouble), tolerance, tolerance, true);
}

/// Compares `compute()` on both backends. CUDA results must be bitwise equal under every schedule.
void expect_cuda_matches_cpu(const std::function<Results()>& compute) {
  const Results expected = run_with_options({.use_cuda = false}, compute);
  Results first_results;
  for (const ScheduleOrder order : kOrders) {
    const int64_t previous_launch_count = host::launch_count();
    const Results actual = run_with_options({.order = order}, compute);
    EXPECT_GT(host::launch_count(), previous_launch_count);
    if (first_results.empty()) first_results = actual;
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(is_close(actual[i], expected[i])) << "result " << i;
      EXPECT_TRUE(at::allclose(actual[i], first_results[i], 0, 0, true)) << "result " << i;
    }
  }
}

/// Returns boxes that may cross the image border, including NaN, infinite, huge and inverted ones.
BoxBatch make_random_boxes(c10::IntArrayRef counts, double image_size, double max_size) {
  std::vector<int64_t> offsets = counts_to_offsets(counts);
  const at::Tensor corners = at::rand({offsets.back(), 2}).mul(1.1).sub(0.1).mul(image_size);
  const at::Tensor boxes = at::cat({corners, corners.add(at::rand(corners.sizes()), max_size)}, 1);
  boxes[1][0].fill_(NAN);
  boxes[2][3].fill_(INFINITY);
  boxes[3].copy_(at::tensor({-1e9, -1e9, 1e9, 1e9}));
  boxes[4].copy_(boxes[4].flip(0));
  return {boxes, std::move(offsets)};
}

ImageBatch make_random_features(std::vector<Size> sizes, int64_t channels, at::ScalarType dtype) {
  const Layout layout(std::move(sizes));
  return {at::randn({layout.pixels(), channels}).to(dtype).requires_grad_(), layout};
}

Results get_output_and_gradients(const at::Tensor& output, c10::ArrayRef<ImageBatch> input) {
  output.backward(at::randn(output.sizes()).to(output.dtype()));
  Results results{output.detach()};
  for (const ImageBatch& level : input) results.push_back(level.values().grad());
  return results;
}

using RoiOperator = std::function<at::Tensor(const ImageBatch&, const BoxBatch&)>;

/// The default channel counts cover scalar loads, vector loads and a second pass over the channels.
void expect_roi_operator_matches_cpu(const RoiOperator& op,
                                     c10::IntArrayRef channel_counts = {5, 264}) {
  for (const at::ScalarType dtype : kFloatDtypes) {
    for (const int64_t channels : channel_counts) {
      SCOPED_TRACE(c10::str(dtype, ", ", channels, " channels"));
      expect_cuda_matches_cpu([&] {
        const ImageBatch input =
            make_random_features({{7, 9}, {2, 2}, {1, 1}, {6, 4}}, channels, dtype);
        return get_output_and_gradients(op(input, make_random_boxes({35, 0, 1, 3}, 16, 8)), input);
      });
    }
  }
}

TEST(CudaOnHost, RoiAlignMatchesCpu) {
  expect_roi_operator_matches_cpu([](const ImageBatch& input, const BoxBatch& boxes) {
    return ops::roi_align(input, boxes, {2, 3}, 0.5, {.sampling_ratio = 2, .aligned = true});
  });
}

TEST(CudaOnHost, RoiPoolMatchesCpu) {
  expect_roi_operator_matches_cpu([](const ImageBatch& input, const BoxBatch& boxes) {
    return ops::roi_pool(input, boxes, {2, 3}, 0.5);
  });
}

TEST(CudaOnHost, PsRoiAlignMatchesCpu) {
  expect_roi_operator_matches_cpu(
      [](const ImageBatch& input, const BoxBatch& boxes) {
        return ops::ps_roi_align(input, boxes, {2, 3}, 0.5, 2);
      },
      {6, 264});
}

TEST(CudaOnHost, PsRoiPoolMatchesCpu) {
  expect_roi_operator_matches_cpu(
      [](const ImageBatch& input, const BoxBatch& boxes) {
        return ops::ps_roi_pool(input, boxes, {2, 3}, 0.5);
      },
      {6, 264});
}

TEST(CudaOnHost, RoiAlignWithMoreBinsAndSamplesThanLanesMatchesCpu) {
  expect_cuda_matches_cpu([] {
    const ImageBatch input = make_random_features({{75, 5}}, 4, at::kFloat);
    const BoxBatch boxes(at::tensor({0.F, -2.F, 5.F, 74.F}).view({1, 4}), {0, 1});
    return get_output_and_gradients(ops::roi_align(input, boxes, {1, 40}), input);
  });
}

TEST(CudaOnHost, MultiScaleRoiAlignMatchesCpu) {
  expect_cuda_matches_cpu([] {
    const std::vector input{make_random_features({{12, 9}, {8, 8}}, 8, at::kFloat),
                            make_random_features({{6, 5}, {4, 4}}, 8, at::kFloat)};
    const ops::RoiAlignOptions options{.sampling_ratio = 2, .canonical_scale = 40};
    return get_output_and_gradients(
        ops::multi_scale_roi_align(input, make_random_boxes({20, 9}, 40, 40), {2, 2}, {0.25, 0.125},
                                   options),
        input);
  });
}

TEST(CudaOnHost, QuantizedRoiAlignMatchesCpu) {
  for (const at::ScalarType dtype : {at::kChar, at::kByte}) {
    for (const int64_t channels : {3, 16}) {
      expect_cuda_matches_cpu([&]() -> Results {
        const ImageBatch input(at::randint(128, {40, channels}, dtype), Layout({{6, 6}, {1, 4}}));
        // Integer coordinates make every sum exact, so both backends round identically.
        const BoxBatch boxes = make_random_boxes({8, 2}, 6, 4);
        return {ops::quantized_roi_align(input, {0.5, 9}, boxes.with_values(boxes.values().round()),
                                         {2, 2}, 1, {.sampling_ratio = 2}, {{0.25, 3}})};
      });
    }
  }
}

Results to_results(const ops::Selection& selection) {
  return {selection.rows, at::tensor(selection.offsets)};
}

/// Runs NMS on one image whose boxes need several thread blocks.
Results run_multi_block_nms() {
  return to_results(ops::nms(make_random_boxes({900}, 100, 60), at::rand({900}), 0.3));
}

TEST(CudaOnHost, NmsMatchesCpu) {
  expect_cuda_matches_cpu(run_multi_block_nms);
  for (const at::ScalarType box_type : {at::kFloat, at::kDouble}) {
    for (const at::ScalarType score_type : {at::kFloat, at::kDouble}) {
      for (const int64_t limit : {0, 7, 1000}) {
        expect_cuda_matches_cpu([&] {
          const BoxBatch boxes = make_random_boxes({600, 0, 1, 99}, 100, 60);
          return to_results(ops::nms(boxes.with_values(boxes.values().to(box_type)),
                                     at::randint(-20, 20, {700}, score_type), 0.4,
                                     {.groups = at::randint(-1, 1, {700}, at::kLong),
                                      .candidates = at::rand({700}).lt(0.9),
                                      .limit = limit}));
        });
      }
    }
  }
}

TEST(CudaOnHost, NmsWithSkippedBarrierDiffersFromCpu) {
  const at::Tensor expected = run_with_options({.use_cuda = false}, run_multi_block_nms).front();
  // The NMS kernel's barrier 2 comes after loading boxes into shared memory, barrier 3 after
  // storing the keep flags, and barrier 4 after the greedy suppression.
  for (const int barrier : {2, 3, 4}) {
    EXPECT_TRUE(std::ranges::any_of(kOrders,
                                    [&](ScheduleOrder order) {
                                      return !run_with_options(
                                                  {.order = order, .skipped_barrier = barrier},
                                                  run_multi_block_nms)[0]
                                                  .equal(expected);
                                    }))
        << "barrier " << barrier;
  }
}

TEST(CudaOnHost, TopkOfLongSegmentsMatchesCpu) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    for (const int64_t score_range : {2, 100'000}) {  // Many tied scores, then almost no ties.
      for (const int64_t k : {1, 7, 60}) {
        expect_cuda_matches_cpu([&]() -> Results {
          const at::Tensor scores = at::randint(-score_range, score_range, {9000}, dtype);
          scores[4321].fill_(NAN);
          scores.slice(0, 5001, 5100).fill_(-INFINITY);
          return {ops::segment_topk(scores, {0, 5001, 5001, 5034, 5037, 9000}, k).rows};
        });
      }
    }
  }
}

TEST(CudaOnHost, ConvWithResidualAndReluMatchesCpu) {
  struct Layer {
    int64_t kernel;
    ops::ConvOptions options;
  };
  for (const Layer& layer :
       std::vector<Layer>{{3, {.padding = {1, 1}}},
                          {7, {.stride = {2, 2}, .padding = {3, 3}}},
                          {1, {.stride = {2, 2}}},
                          {2, {.stride = {3, 1}, .padding = {1, 1}}},
                          {3, {.padding = {2, 2}, .dilation = {2, 2}, .groups = 4}}}) {
    expect_cuda_matches_cpu([&] {
      const ImageBatch input = make_random_features({{41, 35}, {1, 1}, {6, 70}}, 8, at::kDouble);
      const ImageBatch residual = make_random_features({{5, 4}, {1, 1}, {1, 9}}, 4, at::kDouble);
      const at::Tensor weight =
          at::randn({4, 8 / layer.options.groups, layer.kernel, layer.kernel}, at::kDouble)
              .requires_grad_();
      const at::Tensor bias = at::randn({4}, at::kDouble).requires_grad_();
      Results results = get_output_and_gradients(
          ops::conv2d(input, weight, bias, layer.options, {residual, true}).values(),
          {input, residual});
      results.insert(results.end(), {weight.grad(), bias.grad()});
      return results;
    });
  }
}

TEST(CudaOnHost, UploadsOfEqualArraysShareOneDeviceCopy) {
  const auto upload_and_check = [](const std::vector<int64_t>& table, Workspace& workspace) {
    const int64_t* copy = workspace.upload(table);
    EXPECT_TRUE(std::equal(table.begin(), table.end(), copy));
    return copy;
  };
  Workspace first(c10::kCPU), second(c10::kCPU);
  EXPECT_EQ(upload_and_check({4, 5, 6}, first), upload_and_check({4, 5, 6}, second));
  EXPECT_NE(upload_and_check({4, 5, 6}, first), upload_and_check({4, 5, 7}, second));
  // A table that a workspace retains stays valid after the cache has evicted it.
  const int64_t* retained = upload_and_check({9, 8}, first);
  for (int64_t i = 0; i < 100; ++i) {
    Workspace other(c10::kCPU);
    upload_and_check(std::vector<int64_t>(30'000, i), other);
  }
  EXPECT_NE(upload_and_check({9, 8}, second), retained);
  EXPECT_EQ(retained[1], 8);
}

TEST(CudaOnHost, PreAndPostprocessingOperatorsMatchCpu) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    expect_cuda_matches_cpu([&]() -> Results {
      const auto make_boxes = [&](c10::IntArrayRef counts) {
        const BoxBatch boxes = make_random_boxes(counts, 50, 30);
        return boxes.with_values(boxes.values().to(dtype));
      };
      const BoxBatch boxes = make_boxes({900, 20, 0, 80});
      const Layout layout({{9, 7}, {1, 1}, {30, 40}, {5, 5}});
      const Layout resized({{20, 15}, {3, 3}, {11, 17}, {5, 5}});
      const Layout padded({{32, 32}, {3, 4}, {32, 32}, {5, 5}});
      const auto normalize = [&](at::ScalarType input_type) {
        std::vector<ops::SourceImage> input;
        for (const Size& size : layout.sizes()) {
          input.push_back(
              {at::randint(256, {2, size.height, size.width}, input_type), size.width > 5});
        }
        return ops::resize_normalize(input, resized, padded, {0.4, 0.5}, {0.2, 0.3}, dtype)
            .values();
      };
      const BoxBatch mask_boxes = make_boxes({3, 0, 4, 1});
      std::vector<at::Tensor> masks;
      for (const Size& size : layout.sizes()) {
        masks.push_back(at::randint(2, {2, size.height, size.width}, at::kByte));
      }
      return {
          ops::crop_masks({masks}, padded, mask_boxes,
                          at::tensor({0, 1, 1, 4, 5, 5, 9, 7}, at::kLong), 6),
          ops::paste_masks(at::rand({8, 1, 6, 6}, dtype), mask_boxes, layout).at(2),
          ops::decode_keypoints(at::randn({8, 3, 6, 7}, dtype), mask_boxes.values().clamp(-99, 99)),
          normalize(at::kByte),
          normalize(dtype),
          ops::segment_topk(at::randint(-50, 50, {1000}, dtype), boxes.offsets(), 30).rows,
          ops::grid_anchors(at::randn({5, 4}, dtype),
                            {{{20, 30}, {4, 4}, 0, 3}, {{2, 1}, {8, 7}, 3, 2}}),
          ops::decode_boxes(at::randn({1000, 8}, dtype), boxes, padded, {{10, 10, 5, 5}, 4}),
          ops::match_boxes(boxes, make_boxes({12, 0, 3, 1}), 0.3, 0.7, true),
          ops::match_boxes(boxes, make_boxes({12, 0, 3, 1}), 0.5, 0.5, false)};
    });
  }
}

TEST(CudaOnHost, FastPrecisionUsesBfloat16Gemm) {
  const ImageBatch image(at::rand({480, 3}), Layout({{8, 60}}));
  const auto compute_max_score = [&](Precision precision) {
    const DetectorOptions options{.score_threshold = 0, .precision = precision};
    return Detector::load(default_model_path(), options)(image)[0].scores.max().item<float>();
  };
  const float exact = compute_max_score(Precision::kExact),
              fast = compute_max_score(Precision::kFast);
  EXPECT_NE(fast, exact);
  EXPECT_NEAR(fast, exact, 0.02);
  EXPECT_EQ(compute_max_score(Precision::kInt8), fast);
}

TEST(CudaOnHost, EmptyInputLaunchesNothing) {
  const ImageBatch input = make_random_features({{3, 3}}, 4, at::kFloat);
  const BoxBatch no_boxes(at::rand({0, 4}), {0, 0});
  const int64_t previous_launch_count = host::launch_count();
  ops::roi_align(input, no_boxes, {2, 2});
  ops::roi_pool(input, no_boxes, {2, 2});
  ops::nms(no_boxes, at::rand({0}), 0.5);
  ops::segment_topk(at::rand({0}), no_boxes.offsets(), 3);
  ops::decode_boxes(at::rand({0, 4}), no_boxes, input.layout(), {});
  ops::match_boxes(no_boxes, no_boxes, 0.3, 0.7, true);
  EXPECT_EQ(host::launch_count(), previous_launch_count);
}

}  // namespace
}  // namespace nopad
