#include <cmath>

#include <nopad/ops/layers/pool/kernels.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// The input rows that an output row reads. `first` is the first of them.
template <typename T>
struct WindowRows {
  const T* first;
  int64_t count;
};

/// Pools `count` output pixels from `output_x` on. If there are several, their windows must be
/// within the image's width.
template <bool is_average, int count, typename T>
NOPAD_INLINE void pool_pixels(const PoolRow<T>& args, WindowRows<T> rows, int64_t output_x) {
  using V = Vec<T>;
  const int64_t origin = output_x * args.stride.x - args.padding.x;
  const int64_t begin = math::max<int64_t>(origin, 0);
  const int64_t end = math::min(origin + args.kernel_size.x, args.input_size.x);
  const T divisor = rows.count * (end - begin);
  const int64_t pixel_stride = args.input.stride, row_stride = args.input_size.x * pixel_stride;
  const int64_t window_stride = args.stride.x * pixel_stride;
  const T* ring_end = args.input.values + args.input.ring_rows * row_stride;
  // The window's bottom rows are not cached yet, and the hardware prefetcher fetches them too late.
  constexpr int64_t kPrefetchDistance = 4096 / sizeof(T);
  const int64_t uncached_rows =
      args.input.ring_rows == 0 && count > 1 ? math::min(args.stride.y, rows.count) : 0;
  const int64_t prefetch_pixels = count * math::min(args.stride.x, args.kernel_size.x);
  for_each_masked_vector<T>(args.channels, [&](auto vector) {
    for (int64_t y = rows.count - uncached_rows; y < rows.count; ++y) {
      prefetch_range(rows.first + y * row_stride + end * pixel_stride + kPrefetchDistance +
                         vector.first * prefetch_pixels,
                     prefetch_pixels * kLanes<T>);
    }
    V results[count];
    for (V& result : results) result = broadcast<V>(static_cast<T>(is_average ? 0 : -INFINITY));
    const T* row = rows.first;
    for (int64_t y = 0; y < rows.count; ++y) {
      for (int64_t x = begin; x < end; ++x) {
        unrolled_for<count>([&](int i) {
          const V value = vector.load(row + x * pixel_stride + i * window_stride);
          if constexpr (is_average) {
            results[i] += value;
          } else {
            // NaN propagates. The test skips `results[i]`, to shorten the dependency chain.
            const auto is_not_nan = value == value;  // NOLINT(misc-redundant-expression)
            results[i] = is_not_nan ? math::max(results[i], value) : value;
          }
        });
      }
      row += row_stride;
      if (row == ring_end) row = args.input.values;
    }
    unrolled_for<count>([&](int i) {
      vector.store(args.output[output_x + i], is_average ? results[i] / divisor : results[i]);
    });
  });
}

template <bool is_average, typename T>
[[gnu::noinline, gnu::flatten]] void pool_row(const PoolRow<T> args) {
  constexpr int kGroupSize = 4;
  const int64_t top = args.y * args.stride.y - args.padding.y;
  const int64_t first_y = math::clamp<int64_t>(top, 0, args.input_size.y - 1);
  const WindowRows<T> rows{
      args.input.get_row(args.input_offset, first_y, args.input_size.x).values,
      math::min(top + args.kernel_size.y, args.input_size.y) - math::max<int64_t>(top, 0)};
  for (int64_t x = 0; x < args.output_width;) {
    const int64_t left = x * args.stride.x - args.padding.x;
    if (left >= 0 && x + kGroupSize <= args.output_width &&
        left + (kGroupSize - 1) * args.stride.x + args.kernel_size.x <= args.input_size.x) {
      pool_pixels<is_average, kGroupSize>(args, rows, x);
      x += kGroupSize;
    } else {
      pool_pixels<is_average, 1>(args, rows, x++);
    }
  }
}

template <typename T>
void run(const PoolRow<T>& args) {
  args.is_average ? pool_row<true>(args) : pool_row<false>(args);
}

}  // namespace

NOPAD_TASK_KERNEL(PoolRow<float>)
NOPAD_TASK_KERNEL(PoolRow<double>)

}  // namespace nopad
