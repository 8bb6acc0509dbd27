// A segment is a range of consecutive rows, such as the boxes of one image. N segments are
// described by N + 1 non-decreasing offsets that start at 0 and end at the number of rows.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <vector>

namespace nopad {

std::vector<int64_t> counts_to_offsets(c10::IntArrayRef counts);
std::vector<int64_t> offsets_to_counts(c10::IntArrayRef offsets);

/// Throws unless `offsets` describes `row_count` rows. `name` starts the error message.
void check_offsets(std::string_view name, c10::IntArrayRef offsets, int64_t row_count);

/// Throws unless `index` is in [-count, count). Returns `index + count` if `index` is negative.
int64_t wrap_image_index(int64_t index, int64_t count);

/// Returns the rows of the segments at `indices`: a view if they are consecutive, otherwise a copy.
at::Tensor select_segments(const at::Tensor& values, c10::IntArrayRef offsets,
                           c10::IntArrayRef indices);
/// Returns the offsets that describe the result of `select_segments`.
std::vector<int64_t> select_offsets(c10::IntArrayRef offsets, c10::IntArrayRef indices);

/// Returns `padded[i][:counts[i]]` for each i. `class_name` and `row_name` are for error messages.
std::vector<at::Tensor> unpad_segments(std::string_view class_name, std::string_view row_name,
                                       const at::Tensor& padded, c10::IntArrayRef counts);

template <typename Batch>
std::vector<at::Tensor> unbind_all(c10::ArrayRef<Batch> batches) {
  std::vector<at::Tensor> segments;
  for (const Batch& batch : batches) std::ranges::move(batch.unbind(), back_inserter(segments));
  return segments;
}

/// Prints "[a, b, c]", truncated after 8 items.
template <typename T>
std::ostream& print_list(std::ostream& out, const std::vector<T>& items) {
  const size_t shown_count = std::min<size_t>(items.size(), 8);
  out << '[';
  for (size_t i = 0; i < shown_count; ++i) out << (i > 0 ? ", " : "") << items[i];
  if (shown_count < items.size()) out << ", and " << items.size() - shown_count << " more";
  return out << ']';
}

}  // namespace nopad
