// A ragged operand is a [pixels of all images, C] tensor, whose `layout` lists each image's size.
#include <algorithm>
#include <cstring>

#include <nopad/detection/graph/pointwise_call.h>
#include <nopad/detection/graph/shape_checks.h>
#include <nopad/nested/box_batch.h>
#include <nopad/ops/layers/channel_scale/channel_scale.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/per_image.h>
#include <nopad/ops/statistics.h>

namespace nopad::detection {
namespace {

/// Returns whether `operand` is dense and has a batch dimension larger than 1.
bool has_per_image_values(const Value& operand) {
  return !operand.layout && operand.tensor.dim() > 0 && operand.tensor.size(0) > 1;
}

/// Applies `function` in cache-sized chunks. ATen's scalar tail loop rounds differently from its
/// vectorized loop, so for batch invariance no chunk spans two images, and each chunk is too small
/// for ATen to split among threads.
at::Tensor apply_chunked(PointwiseFunction function, c10::ArrayRef<Value> operands,
                         const Layout& layout) {
  constexpr int64_t kChunkElements = 1 << 14;
  const auto apply_to_pixel_range = [&](int64_t image_index, int64_t begin, int64_t end) {
    std::vector<at::Tensor> slices;
    for (const Value& operand : operands) {
      at::Tensor slice = operand.tensor.detach();
      if (operand.layout) slice = slice.slice(0, begin, end).contiguous();
      if (has_per_image_values(operand)) slice = slice.narrow(0, image_index, 1);
      slices.push_back(std::move(slice));
    }
    return function(slices).contiguous();
  };
  const at::Tensor first_pixel_output =
      apply_to_pixel_range(0, 0, 1);  // Determines the dtype and the channels.
  const at::Tensor output =
      allocate_output({layout.pixels(), first_pixel_output.size(1)}, first_pixel_output.options());
  const int64_t pixels_per_chunk =
      std::max<int64_t>(kChunkElements / first_pixel_output.size(1), 1);
  const std::vector<int64_t>& offsets = layout.offsets();
  std::vector<std::pair<int64_t, int64_t>> chunks;  // (image index, first pixel index)
  for (int64_t image_index = 0; image_index < layout.size(); ++image_index) {
    for (int64_t first_pixel = offsets[image_index]; first_pixel < offsets[image_index + 1];
         first_pixel += pixels_per_chunk)
      chunks.emplace_back(image_index, first_pixel);
  }
  auto* destination = static_cast<std::byte*>(output.data_ptr());
  const int64_t pixel_stride_bytes = output.stride(0) * output.element_size();
  parallel_tasks(std::ssize(chunks), [&](int64_t index, int /*thread*/) {
    const auto [image_index, first_pixel] = chunks[index];
    const at::Tensor chunk =
        apply_to_pixel_range(image_index, first_pixel,
                             std::min(first_pixel + pixels_per_chunk, offsets[image_index + 1]));
    const auto* source = static_cast<const std::byte*>(chunk.const_data_ptr());
    const int64_t copy_count = output.is_contiguous() ? 1 : chunk.size(0);
    const size_t copy_bytes = chunk.nbytes() / copy_count;
    for (int64_t i = 0; i < copy_count; ++i)
      std::memcpy(destination + (first_pixel + i) * pixel_stride_bytes, source + i * copy_bytes,
                  copy_bytes);
  });
  return output;
}

Value apply_to_ragged(PointwiseFunction function, std::vector<Value> operands,
                      const Layout& layout) {
  bool use_chunks = true;
  for (Value& operand : operands) {
    if (operand.layout) check_same_layout(layout, *operand.layout);
    if (!operand.layout && operand.tensor.dim() > 0) operand.tensor = operand.tensor.flatten(1);
    use_chunks &= is_cpu_inference({operand.tensor});
  }
  if (use_chunks) return ImageBatch(apply_chunked(function, operands, layout), layout);
  std::vector<at::Tensor> tensors;
  tensors.reserve(operands.size());
  for (const Value& operand : operands) {
    tensors.push_back(has_per_image_values(operand)
                          ? ops::segment_broadcast(operand.tensor, layout.offsets())
                          : operand.tensor);
  }
  return ImageBatch(function(tensors), layout);
}

}  // namespace

Value call_pointwise(PointwiseFunction function, c10::ArrayRef<Value> operands) {
  std::vector<at::Tensor> tensors;
  for (const Value& operand : operands) {
    if (operand.layout) return apply_to_ragged(function, operands.vec(), *operand.layout);
    tensors.push_back(operand.tensor);
  }
  // Binary arithmetic rounds the same way in ATen's tail loop, so only unary functions need chunks.
  const Value& input = operands.front();
  if (operands.size() > 1 || input.tensor.dim() < 2 || !is_cpu_inference({input.tensor})) {
    return function(tensors);
  }
  const ImageBatch batch = input.to_image_batch();
  return input.with_image_batch(
      batch.with_values(apply_chunked(function, {Value(batch)}, batch.layout())));
}

std::optional<Value> try_multiply_per_channel(c10::ArrayRef<Value> operands) {
  const size_t ragged_index = operands[0].layout ? 0 : 1;
  const Value &input = operands[ragged_index], &scales = operands[1 - ragged_index];
  const at::ScalarType dtype = input.tensor.scalar_type();
  if (!input.layout || scales.layout || box_dtype(dtype) != dtype ||
      scales.tensor.dtype() != dtype ||
      scales.tensor.sizes() != c10::IntArrayRef{input.layout->size(), input.tensor.size(1), 1, 1}) {
    return {};
  }
  return input.with_tensor(
      scale_segments(input.tensor, scales.tensor.flatten(1), input.layout->offsets()));
}

}  // namespace nopad::detection
