#include <c10/util/Exception.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <ostream>

#include <nopad/nested/layout.h>
#include <nopad/nested/segments.h>

namespace nopad {

Layout::Layout(std::vector<Size> sizes) {
  std::vector<int64_t> offsets{0};
  for (const Size& size : sizes) {
    TORCH_CHECK_VALUE(
        size.height > 0 && size.width > 0 && size.height <= kMaxSide && size.width <= kMaxSide,
        "image ", offsets.size() - 1, " has size ", size, ", but height and width must be in [1, ",
        kMaxSide, "]");
    TORCH_CHECK_VALUE(size.pixels() <= std::numeric_limits<int64_t>::max() - offsets.back(),
                      "the pixel count of the batch overflows int64 at image ", offsets.size() - 1);
    offsets.push_back(offsets.back() + size.pixels());
  }
  data_ = std::make_shared<Data>(std::move(sizes), std::move(offsets));
}

Layout Layout::from_flat(c10::IntArrayRef flat_sizes) {
  TORCH_CHECK_VALUE(flat_sizes.size() % 2 == 0, "sizes must be pairs of height and width, got ",
                    flat_sizes);
  std::vector<Size> sizes;
  for (size_t i = 0; i < flat_sizes.size(); i += 2)
    sizes.push_back({flat_sizes[i], flat_sizes[i + 1]});
  // Reusing a recent Layout also reuses the output layouts that `derived` cached in it.
  constexpr size_t kCacheSize = 16;
  thread_local std::deque<Layout> cache;
  const auto entry = std::ranges::find(cache, sizes, &Layout::sizes);
  if (entry != cache.end()) return *entry;
  if (cache.size() == kCacheSize) cache.pop_back();
  return cache.emplace_front(std::move(sizes));
}

Layout Layout::derived(const std::vector<int64_t>& key, c10::function_ref<Layout()> compute) const {
  const std::scoped_lock lock(data_->mutex);
  auto entry = data_->derived.find(key);
  if (entry == data_->derived.end()) {
    const Layout computed = compute();
    // A null entry stands for this layout itself, which avoids a shared_ptr cycle.
    entry = data_->derived.emplace(key, computed == *this ? nullptr : computed.data_).first;
  }
  Layout result = *this;
  if (entry->second) result.data_ = entry->second;
  return result;
}

std::vector<int64_t> Layout::flat() const {
  std::vector<int64_t> flat;
  for (const Size& size : sizes()) flat.insert(flat.end(), {size.height, size.width});
  return flat;
}

std::ostream& operator<<(std::ostream& out, const Size& size) {
  return out << size.height << 'x' << size.width;
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return print_list(out, layout.sizes());
}

}  // namespace nopad
