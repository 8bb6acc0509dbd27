#include <ATen/ops/cat.h>
#include <ATen/ops/pad_sequence.h>

#include <numeric>
#include <ranges>

#include <nopad/nested/segment_batch.h>
#include <nopad/nested/segments.h>

namespace nopad {

std::vector<int64_t> counts_to_offsets(c10::IntArrayRef counts) {
  std::vector<int64_t> offsets(counts.size() + 1, 0);
  std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
  return offsets;
}

std::vector<int64_t> offsets_to_counts(c10::IntArrayRef offsets) {
  std::vector<int64_t> counts;
  for (const auto [begin, end] : std::views::pairwise(offsets)) counts.push_back(end - begin);
  return counts;
}

void check_offsets(std::string_view name, c10::IntArrayRef offsets, int64_t row_count) {
  TORCH_CHECK_VALUE(!offsets.empty() && offsets.front() == 0 && offsets.back() == row_count &&
                        std::ranges::is_sorted(offsets),
                    name, " must be non-decreasing from 0 to the number of rows, ", row_count,
                    ", got ", offsets);
}

int64_t wrap_image_index(int64_t index, int64_t image_count) {
  TORCH_CHECK_INDEX(index >= -image_count && index < image_count, "image index ", index,
                    " is out of range for a batch of ", image_count);
  return index < 0 ? index + image_count : index;
}

at::Tensor select_segments(const at::Tensor& values, c10::IntArrayRef offsets,
                           c10::IntArrayRef indices) {
  if (indices.empty()) return values.narrow(0, 0, 0);
  const auto wrap_index = [&](int64_t index) {
    return wrap_image_index(index, std::ssize(offsets) - 1);
  };
  const auto is_not_consecutive = [](int64_t a, int64_t b) { return b != a + 1; };
  if (std::ranges::adjacent_find(indices, is_not_consecutive, wrap_index) == indices.end()) {
    return values.slice(0, offsets[wrap_index(indices.front())],
                        offsets[wrap_index(indices.back()) + 1]);
  }
  const std::vector<at::Tensor> segments = values.split_with_sizes(offsets_to_counts(offsets));
  const auto get_segment = [&](int64_t index) { return segments[wrap_index(index)]; };
  return at::cat(indices | std::views::transform(get_segment) | std::ranges::to<std::vector>());
}

std::vector<int64_t> select_offsets(c10::IntArrayRef offsets, c10::IntArrayRef indices) {
  std::vector<int64_t> selected_offsets{0};
  for (const int64_t index : indices) {
    const int64_t image_index = wrap_image_index(index, std::ssize(offsets) - 1);
    selected_offsets.push_back(selected_offsets.back() + offsets[image_index + 1] -
                               offsets[image_index]);
  }
  return selected_offsets;
}

std::vector<at::Tensor> unpad_segments(std::string_view class_name, std::string_view dim_name,
                                       const at::Tensor& padded, c10::IntArrayRef counts) {
  TORCH_CHECK_VALUE(padded.dim() >= 3 && padded.size(0) == std::ssize(counts), class_name,
                    ": padded must be [", counts.size(), ", ", dim_name, ", ...], got ",
                    padded.sizes());
  std::vector<at::Tensor> segments = padded.unbind();
  for (const auto [i, count] : std::views::enumerate(counts)) {
    TORCH_CHECK_VALUE(count >= 0 && count <= padded.size(1), class_name, ": counts[", i,
                      "] must be in [0, ", padded.size(1), "], got ", count);
    segments[i] = segments[i].narrow(0, 0, count);
  }
  return segments;
}

std::vector<int64_t> SegmentBatch::counts() const { return offsets_to_counts(offsets_); }

at::Tensor SegmentBatch::operator[](int64_t index) const {
  return select_segments(values_, offsets_, {index});
}

at::Tensor SegmentBatch::to_padded(double fill) const {
  if (size() == 0) return values_.unsqueeze(1).narrow(1, 0, 0);
  return at::pad_sequence(unbind(), /*batch_first=*/true, fill);
}

}  // namespace nopad
