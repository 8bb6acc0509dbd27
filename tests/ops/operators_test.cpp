// Tests the C++ entry points on small literal inputs. The pytest suite covers the edge cases.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include <nopad/ops/layers.h>
#include <nopad/ops/nms.h>
#include <nopad/ops/roi.h>

#include "../support/errors.h"

namespace nopad {
namespace {

using testing::ElementsAre;

std::vector<float> to_float_vector(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to(at::kFloat).contiguous();
  return {flat.data_ptr<float>(), flat.data_ptr<float>() + flat.numel()};
}

/// Returns a 1x1 image with the value 0, and a 4x4 image with the values 1 to 16.
ImageBatch make_arange_batch() {
  return {at::arange(17, at::kFloat).unsqueeze(1), Layout({{1, 1}, {4, 4}})};
}

BoxBatch make_box_in_image_1(c10::ArrayRef<float> box) {
  return {at::tensor(box).view({1, 4}), {0, 0, 1}};
}

TEST(Roi, PoolsFromTheImageOfTheBox) {
  const ImageBatch input = make_arange_batch();
  const BoxBatch box = make_box_in_image_1({0, 0, 2, 2});
  EXPECT_THAT(to_float_vector(ops::roi_align(input, box, {1, 1})), ElementsAre(6));
  EXPECT_THAT(to_float_vector(ops::ps_roi_align(input, box, {1, 1})), ElementsAre(3.5));
  EXPECT_THAT(to_float_vector(ops::roi_pool(input, box, {1, 1})), ElementsAre(11));
  EXPECT_THAT(to_float_vector(ops::ps_roi_pool(input, box, {1, 1})), ElementsAre(3.5));
  const at::Tensor quantized =
      ops::quantized_roi_align(input.to(at::kByte), {1, 0}, box, {1, 1}, 1, {}, {{0.5, 100}});
  EXPECT_THAT(to_float_vector(quantized), ElementsAre(112));
}

TEST(Roi, GradientFlowsToSampledPixels) {
  const ImageBatch input = make_arange_batch();
  input.values().requires_grad_();
  ops::roi_align(input, make_box_in_image_1({0, 0, 1, 1}), {1, 1}).sum().backward();
  EXPECT_THAT(to_float_vector(input.values().grad()),
              ElementsAre(0, 0.25, 0.25, 0, 0, 0.25, 0.25, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0));
}

TEST(Roi, RejectsMismatchedImageCount) {
  const BoxBatch boxes(at::ones({1, 4}), {0, 1});
  EXPECT_THAT([&] { ops::roi_align(make_arange_batch(), boxes, {1, 1}); },
              throws_error_with("boxes has 1 images but input has 2"));
}

TEST(Nms, SuppressesOnlyWithinImageAndGroup) {
  const BoxBatch boxes(at::tensor({0.F, 0.F, 9.F, 9.F}).repeat({5, 1}), {0, 3, 5});
  const at::Tensor scores = at::tensor({1.F, 3.F, 2.F, 5.F, 5.F});
  const at::Tensor groups = at::tensor({7, 0, 0, 0, 0});
  const ops::Selection kept = ops::nms(boxes, scores, 0.5, {.groups = groups});
  EXPECT_THAT(to_float_vector(kept.rows), ElementsAre(1, 0, 3));
  EXPECT_THAT(kept.offsets, ElementsAre(0, 2, 3));
  EXPECT_THAT(to_float_vector(ops::nms(boxes, scores, 0.5, {.groups = groups, .limit = 1}).rows),
              ElementsAre(1, 3));
}

TEST(Layers, SlidingWindowDoesNotCrossImageBoundary) {
  const ImageBatch ones(at::ones({7, 1}), Layout({{1, 3}, {2, 2}}));
  EXPECT_THAT(
      to_float_vector(ops::conv2d(ones, at::ones({1, 1, 3, 3}), {}, {.padding = {1, 1}}).values()),
      ElementsAre(2, 3, 2, 4, 4, 4, 4));
  const ops::Window window{.kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}};
  EXPECT_THAT(to_float_vector(ops::max_pool2d(make_arange_batch(), window).values()),
              ElementsAre(0, 6, 8, 14, 16));
}

}  // namespace
}  // namespace nopad
