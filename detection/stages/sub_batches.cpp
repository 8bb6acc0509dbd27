#include <ATen/ThreadLocalState.h>

#include <algorithm>
#include <atomic>

#include <nopad/detection/stages/sub_batches.h>
#include <nopad/ops/runtime/parallel.h>

namespace nopad::detection {
namespace {

struct SubBatch {
  size_t first, count;
  int64_t pixels;
};

std::vector<SubBatch> split_by_pixels(c10::IntArrayRef pixel_counts, int64_t max_pixels) {
  std::vector<SubBatch> batches;
  for (size_t i = 0; i < pixel_counts.size(); ++i) {
    if (batches.empty() || batches.back().pixels + pixel_counts[i] > max_pixels)
      batches.push_back({i, 0, 0});
    ++batches.back().count;
    batches.back().pixels += pixel_counts[i];
  }
  return batches;
}

/// Returns the maximum pixel count of any thread, if each sub-batch goes to the first idle thread.
int64_t compute_max_thread_pixels(const std::vector<SubBatch>& batches, int thread_count) {
  std::vector<int64_t> thread_pixels(thread_count);
  for (const SubBatch& batch : batches) *std::ranges::min_element(thread_pixels) += batch.pixels;
  return std::ranges::max(thread_pixels);
}

/// Returns sub-batches that load all threads about equally, or an empty vector on failure.
std::vector<SubBatch> split_for_threads(c10::IntArrayRef pixel_counts, int64_t max_pixels,
                                        int thread_count) {
  constexpr double kMaxImbalance = 1.07;  // the pixels of the busiest thread / the mean
  const int64_t max_thread_pixels = max_pixels / thread_count;
  if (thread_count == 1 || pixel_counts.empty() ||
      std::ranges::max(pixel_counts) > max_thread_pixels)
    return {};
  const int64_t total_pixels = std::ranges::fold_left(pixel_counts, int64_t{0}, std::plus());
  const int64_t mean_thread_pixels = (total_pixels + thread_count - 1) / thread_count;
  // Larger sub-batches read the weights less often, and smaller sub-batches are easier to balance.
  for (int64_t pixel_limit = std::min(max_thread_pixels, mean_thread_pixels); pixel_limit > 0;
       pixel_limit /= 2) {
    std::vector<SubBatch> batches = split_by_pixels(pixel_counts, pixel_limit);
    // Large sub-batches run first, so that later ones can reuse their freed memory.
    std::ranges::stable_sort(batches, std::greater(), &SubBatch::pixels);
    if (compute_max_thread_pixels(batches, thread_count) <= kMaxImbalance * mean_thread_pixels)
      return batches;
  }
  return {};
}

}  // namespace

void for_each_sub_batch(c10::IntArrayRef pixel_counts, int64_t max_pixels, int thread_count,
                        c10::function_ref<void(size_t, size_t)> run) {
  const std::vector<SubBatch> batches = split_for_threads(pixel_counts, max_pixels, thread_count);
  if (batches.empty()) {
    for (const SubBatch& batch : split_by_pixels(pixel_counts, max_pixels))
      run(batch.first, batch.count);
    return;
  }
  const at::ThreadLocalState caller_state;
  std::atomic<size_t> next_index = 0;
  parallel_tasks(thread_count, [&](int64_t /*task*/, int /*thread*/) {
    const at::ThreadLocalStateGuard state_guard(caller_state);
    const ThreadCountScope single_thread(1);
    try {
      for (size_t i = next_index++; i < batches.size(); i = next_index++)
        run(batches[i].first, batches[i].count);
    } catch (...) {
      next_index = batches.size();  // stops the other threads
      throw;
    }
  });
}

}  // namespace nopad::detection
