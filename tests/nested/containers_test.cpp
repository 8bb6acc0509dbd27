#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>

#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>

#include "../support/errors.h"

namespace nopad {
namespace {

using testing::ElementsAre;

TEST(Layout, OffsetsAreCumulativePixelCounts) {
  EXPECT_THAT(Layout({{3, 2}, {1, 4}, {2, 2}}).offsets(), ElementsAre(0, 6, 10, 14));
  EXPECT_THAT(Layout().offsets(), ElementsAre(0));
  EXPECT_EQ(Layout({{1 << 20, 1 << 20}, {1, 1}}).pixels(), (int64_t{1} << 40) + 1);
}

TEST(Layout, InvalidSizeErrorMentionsImageIndex) {
  EXPECT_THAT([] { Layout({{3, 2}, {0, 4}}); }, throws_error_with("image 1 has size 0x4"));
  EXPECT_THAT([] { Layout::from_flat({3, 2, 1}); }, throws_error_with("pairs of height and width"));
}

TEST(ImageBatch, FromListPacksRowMajorChannelsLast) {
  const at::Tensor first = at::arange(12).view({2, 3, 2});
  const auto batch = ImageBatch::from_list({first, at::arange(2).view({2, 1, 1})});
  const at::Tensor values = batch.values().contiguous();
  EXPECT_THAT(std::vector(values.data_ptr<int64_t>(), values.data_ptr<int64_t>() + values.numel()),
              ElementsAre(0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11, 0, 1));
  EXPECT_TRUE(batch[0].equal(first));
  EXPECT_TRUE(batch[-1].is_alias_of(batch.values()));
}

TEST(ImageBatch, PaddingRoundTripKeepsValuesAndGradient) {
  const at::Tensor tall = at::rand({3, 5, 2}).requires_grad_();
  const auto batch = ImageBatch::from_list({tall, at::rand({3, 1, 4})});
  const at::Tensor padded = batch.to_padded(-1);
  EXPECT_THAT(padded.sizes(), ElementsAre(2, 3, 5, 4));
  EXPECT_EQ(padded.eq(-1).sum().item<int64_t>(), 3 * (40 - 14));
  const auto restored = ImageBatch::from_padded(padded, batch.layout());
  EXPECT_TRUE(restored.values().equal(batch.values()));
  restored.values().sum().backward();
  EXPECT_TRUE(tall.grad().eq(1).all().item<bool>());
}

TEST(BoxBatch, KeepsImagesWithoutBoxesAndPromotesHalfToFloat32) {
  const auto batch = BoxBatch::from_list({at::rand({2, 4}), at::rand({0, 4}), at::rand({1, 4})});
  EXPECT_THAT(batch.offsets(), ElementsAre(0, 2, 2, 3));
  EXPECT_THAT(BoxBatch::cat({batch.select({2, 1}), batch}).counts(), ElementsAre(1, 0, 2, 0, 1));
  EXPECT_EQ(batch.to(at::kHalf).values().scalar_type(), at::kFloat);
}

}  // namespace
}  // namespace nopad
