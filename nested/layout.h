#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <iosfwd>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace nopad {

struct Size {
  int64_t height = 0;
  int64_t width = 0;

  int64_t pixels() const { return height * width; }
  bool operator==(const Size&) const = default;
};

/// The size and offset of each image in a batch. It is immutable host data, and cheap to copy.
class Layout {
 public:
  /// The largest height or width for which every pixel coordinate is exact in float32.
  static constexpr int64_t kMaxSide = int64_t{1} << 24;

  Layout() : Layout(std::vector<Size>{}) {}
  explicit Layout(std::vector<Size> sizes);

  /// Parses [height0, width0, height1, width1, ...], the `sizes` argument of the operators. Each
  /// thread caches its recent results, so that equal sizes share the cache of `derived`.
  static Layout from_flat(c10::IntArrayRef flat);
  std::vector<int64_t> flat() const;

  int64_t size() const { return static_cast<int64_t>(sizes().size()); }
  const std::vector<Size>& sizes() const { return data_->sizes; }
  /// Returns `size() + 1` offsets: image i has the pixels in [offsets()[i], offsets()[i + 1]).
  const std::vector<int64_t>& offsets() const { return data_->offsets; }
  int64_t pixels() const { return offsets().back(); }

  bool operator==(const Layout& other) const {
    return data_ == other.data_ || sizes() == other.sizes();
  }

  /// Returns `compute()`, a layer's output layout, memoized under `key`, that layer's geometry.
  Layout derived(const std::vector<int64_t>& key, c10::function_ref<Layout()> compute) const;

 private:
  struct Data {
    std::vector<Size> sizes;
    std::vector<int64_t> offsets;
    mutable std::mutex mutex;
    /// A null entry means that the output layout equals this one, which avoids a reference cycle.
    mutable std::map<std::vector<int64_t>, std::shared_ptr<const Data>> derived;
  };
  std::shared_ptr<const Data> data_;
};

std::ostream& operator<<(std::ostream& out, const Size& size);
std::ostream& operator<<(std::ostream& out, const Layout& layout);

}  // namespace nopad
