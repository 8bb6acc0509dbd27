// Register blocking over channels, for the CPU pooling kernels.
#pragma once

#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// Consecutive channels, starting at channel `first`, that are held in `count` registers of type V.
template <typename T, typename V, int count>
struct ChannelBlock {
  using Value = V;
  static constexpr int kVectorCount = count;
  static constexpr int kLanesPerVector = std::is_same_v<T, V> ? 1 : kLanes<T>;

  int64_t first;

  /// Returns the first channel of register `i`.
  NOPAD_INLINE int64_t operator[](int i) const { return first + int64_t{i} * kLanesPerVector; }
};

/// Calls `visit(block)` for blocks that cover all channels, widest first. Vector blocks are used
/// only if the channels are contiguous in memory.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_channel_block(int64_t channel_count, bool is_contiguous,
                                         const Visit& visit) {
  int64_t first = 0;
  const auto visit_blocks = [&]<typename V, int count>(ChannelBlock<T, V, count> block) {
    for (; first + block[count] <= channel_count; first += block[count])
      visit(decltype(block){first});
  };
  if (is_contiguous) {
    visit_blocks(ChannelBlock<T, Vec<T>, 8>{});
    visit_blocks(ChannelBlock<T, Vec<T>, 2>{});
    visit_blocks(ChannelBlock<T, Vec<T>, 1>{});
  }
  visit_blocks(ChannelBlock<T, T, 4>{});
  visit_blocks(ChannelBlock<T, T, 1>{});
}

/// The unsigned integer type with V's lane count and lane width.
template <typename T, typename V>
using IndexVector = std::conditional_t<std::is_same_v<T, V>, Bits<T>, Vec<Bits<T>>>;

}  // namespace
}  // namespace nopad
