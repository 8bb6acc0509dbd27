#pragma once

#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// A queue of cache lines to prefetch. A GEMM issues a few in each iteration of its K loop, because
/// a burst of prefetches would stall it.
class Prefetcher {
 public:
  static constexpr int64_t kMaxLines = 4096;

  /// `lines` is storage for kMaxLines pointers.
  explicit Prefetcher(const char** lines) : lines_(lines), next_(lines), end_(lines) {}

  void clear() { next_ = end_ = lines_; }

  template <typename T>
  NOPAD_INLINE void enqueue(const T* data, int64_t count) {
    const auto* bytes = reinterpret_cast<const char*>(data);
    const int64_t line_count =
        math::min(ceil_div(count, kCacheLineElements<T>), lines_ + kMaxLines - end_);
    for (int64_t i = 0; i < line_count; ++i) end_[i] = bytes + i * kCacheLineBytes;
    end_ += line_count;
  }

  /// Divides the queued lines evenly among `count` calls of `issue_batch`.
  void set_batch_count(int64_t count) {
    batch_size_ = end_ == next_ ? 0 : ceil_div(end_ - next_, math::max<int64_t>(count, 1));
  }

  NOPAD_INLINE void issue_batch() {
    for (const char** stop = math::min(next_ + batch_size_, end_); next_ < stop; ++next_) {
      __builtin_prefetch(*next_, 0, 2);
    }
  }

 private:
  const char **lines_, **next_, **end_;
  int64_t batch_size_ = 0;
};

}  // namespace
}  // namespace nopad
