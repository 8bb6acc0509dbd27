#include <utility>

#include <nopad/ops/layers/transpose/kernels.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

using V = Vec<float>;
constexpr int kBlockSize = kLanes<float>;

/// Interleaves the lanes of `a` and `b`, starting at lane `first` of each.
template <int first, int... lane>
NOPAD_INLINE V interleave(V a, V b, std::integer_sequence<int, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * kBlockSize)...);
}

/// Transposes a kBlockSize x kBlockSize block in log2(kBlockSize) rounds of interleaving.
NOPAD_INLINE void transpose_block(StridedRows<const float> input, StridedRows<float> output) {
  constexpr auto kLaneIndices = std::make_integer_sequence<int, kBlockSize>();
  V rows[kBlockSize];
#pragma GCC unroll 16
  for (int i = 0; i < kBlockSize; ++i) rows[i] = load<V>(input[i]);
#pragma GCC unroll 4
  for (int bit = 1; bit < kBlockSize; bit *= 2) {
    V interleaved[kBlockSize];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kBlockSize / 2; ++i) {
      interleaved[2 * i] = interleave<0>(rows[i], rows[i + kBlockSize / 2], kLaneIndices);
      interleaved[2 * i + 1] =
          interleave<kBlockSize / 2>(rows[i], rows[i + kBlockSize / 2], kLaneIndices);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kBlockSize; ++i) rows[i] = interleaved[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kBlockSize; ++i) store(output[i], rows[i]);
}

void run(const TransposeMatrices& args, Workspace& /*workspace*/) {
  constexpr int64_t kTaskTileSize = 256;
  const int64_t row_count = args.row_count, column_count = args.column_count;
  const int64_t tasks_y = ceil_div(row_count, kTaskTileSize),
                tasks_x = ceil_div(column_count, kTaskTileSize);
  parallel_tasks(args.matrix_count * tasks_y * tasks_x, [&](int64_t task, int /*thread*/) {
    const int64_t start = task / (tasks_y * tasks_x) * row_count * column_count;
    const int64_t top = task % tasks_y * kTaskTileSize,
                  left = task / tasks_y % tasks_x * kTaskTileSize;
    const int64_t bottom = math::min(top + kTaskTileSize, row_count),
                  right = math::min(left + kTaskTileSize, column_count);
    const StridedRows<const float> input{args.input + start, column_count};
    const StridedRows<float> output{args.output + start, row_count};
    if (bottom - top < kBlockSize || right - left < kBlockSize) {
      for (int64_t x = left; x < right; ++x) {
        for (int64_t y = top; y < bottom; ++y) output[x][y] = input[y][x];
      }
      return;
    }
    // The last block of a row or column overlaps the previous block.
    for (int64_t row = top; row < bottom; row += kBlockSize) {
      for (int64_t column = left; column < right; column += kBlockSize) {
        const int64_t y = math::min(row, bottom - kBlockSize),
                      x = math::min(column, right - kBlockSize);
        transpose_block({input[y] + x, column_count}, {output[x] + y, row_count});
      }
    }
  });
}

}  // namespace

NOPAD_KERNEL(TransposeMatrices)

}  // namespace nopad
