#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <ranges>

#include <nopad/nested/image_batch.h>
#include <nopad/nested/segments.h>

namespace nopad {
namespace {

at::Tensor view_as_image(const at::Tensor& pixels, const Size& size) {
  return pixels.unflatten(0, {size.height, size.width}).permute({2, 0, 1});
}

/// Concatenates [pixels, C] `tensors` of one dtype. Error messages name tensor i "<item_name> i".
at::Tensor concat_pixels(const char* item_name, const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return at::empty({0, 3}, at::kFloat);
  const at::Tensor& first = tensors.front();
  for (const auto [i, tensor] : std::views::enumerate(tensors)) {
    TORCH_CHECK_VALUE(tensor.size(1) == first.size(1), "ImageBatch: ", item_name, " ", i, " has ",
                      tensor.size(1), " channels but ", item_name, " 0 has ", first.size(1));
    TORCH_CHECK_TYPE(tensor.dtype() == first.dtype(), "ImageBatch: ", item_name, " ", i,
                     " has dtype ", tensor.scalar_type(), " but ", item_name, " 0 has ",
                     first.scalar_type());
    TORCH_CHECK_VALUE(tensor.device() == first.device(), "ImageBatch: ", item_name, " ", i,
                      " is on device ", tensor.device(), " but ", item_name, " 0 is on ",
                      first.device());
  }
  return at::cat(tensors);
}

}  // namespace

ImageBatch::ImageBatch(at::Tensor values, Layout layout)
    : values_(std::move(values)), layout_(std::move(layout)) {
  TORCH_CHECK_VALUE(values_.dim() == 2, "ImageBatch: values must be [pixels, channels], got ",
                    values_.sizes());
  TORCH_CHECK_VALUE(values_.size(0) == layout_.pixels(), "ImageBatch: sizes ", layout_, " have ",
                    layout_.pixels(), " pixels but values has ", values_.size(0), " rows");
}

ImageBatch ImageBatch::from_list(at::TensorList images) {
  std::vector<Size> sizes;
  std::vector<at::Tensor> tensors;
  for (const at::Tensor& image : images) {
    TORCH_CHECK_VALUE(image.dim() == 3, "ImageBatch: image ", sizes.size(),
                      " must be [channels, height, width], got ", image.sizes());
    sizes.push_back({image.size(1), image.size(2)});
    tensors.push_back(image.permute({1, 2, 0}).flatten(0, 1));
  }
  Layout layout(std::move(sizes));
  return {concat_pixels("image", tensors), std::move(layout)};
}

ImageBatch ImageBatch::from_padded(const at::Tensor& padded, const Layout& layout) {
  TORCH_CHECK_VALUE(padded.dim() == 4 && padded.size(0) == layout.size(),
                    "ImageBatch: padded must be [", layout.size(),
                    ", channels, height, width], got ", padded.sizes());
  if (layout.size() == 0) return {padded.reshape({0, padded.size(1)}), layout};
  std::vector<at::Tensor> images = padded.unbind();
  for (const auto [i, size] : std::views::enumerate(layout.sizes())) {
    TORCH_CHECK_VALUE(size.height <= padded.size(2) && size.width <= padded.size(3),
                      "ImageBatch: image ", i, " of size ", size, " exceeds the padded shape ",
                      padded.sizes());
    images[i] = images[i].narrow(1, 0, size.height).narrow(2, 0, size.width);
  }
  return from_list(images);
}

ImageBatch ImageBatch::cat(c10::ArrayRef<ImageBatch> batches) {
  std::vector<Size> sizes;
  std::vector<at::Tensor> tensors;
  for (const ImageBatch& batch : batches) {
    // An empty batch may come from an empty list, so its channel count and dtype are arbitrary.
    if (batch.size() == 0) continue;
    sizes.append_range(batch.layout().sizes());
    tensors.push_back(batch.values());
  }
  if (tensors.empty() && !batches.empty()) return batches.front();
  return {concat_pixels("batch", tensors), Layout(std::move(sizes))};
}

at::Tensor ImageBatch::operator[](int64_t index) const {
  const int64_t image_index = wrap_image_index(index, size());
  const Size& image_size = layout_.sizes()[image_index];
  return view_as_image(values_.narrow(0, layout_.offsets()[image_index], image_size.pixels()),
                       image_size);
}

std::vector<at::Tensor> ImageBatch::unbind() const {
  // Split once: the backward pass of N separate slices would allocate N full [P, C] gradients.
  std::vector<at::Tensor> images = values_.split_with_sizes(offsets_to_counts(layout_.offsets()));
  for (size_t i = 0; i < images.size(); ++i)
    images[i] = view_as_image(images[i], layout_.sizes()[i]);
  return images;
}

ImageBatch ImageBatch::select(c10::IntArrayRef indices) const {
  std::vector<Size> sizes;
  for (const int64_t index : indices) {
    sizes.push_back(layout_.sizes()[wrap_image_index(index, size())]);
  }
  return {select_segments(values_, layout_.offsets(), indices), Layout(std::move(sizes))};
}

at::Tensor ImageBatch::to_padded(double fill) const {
  if (size() == 0) return values_.reshape({0, channels(), 0, 0});
  const int64_t height = std::ranges::max(layout_.sizes(), {}, &Size::height).height;
  const int64_t width = std::ranges::max(layout_.sizes(), {}, &Size::width).width;
  std::vector<at::Tensor> images = unbind();
  for (at::Tensor& image : images) {
    image = at::constant_pad_nd(image, {0, width - image.size(2), 0, height - image.size(1)}, fill);
  }
  return at::stack(images);
}

ImageBatch ImageBatch::to(at::TensorOptions options, bool non_blocking) const {
  return with_values(values_.to(options, non_blocking));
}

std::ostream& operator<<(std::ostream& out, const ImageBatch& batch) {
  return out << "ImageBatch(sizes=" << batch.layout() << ", channels=" << batch.channels()
             << ", dtype=" << c10::getDtypeNames(batch.values().scalar_type()).first
             << ", device=" << batch.values().device() << ')';
}

}  // namespace nopad
