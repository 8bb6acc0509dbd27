// Divides a layer into tasks along two dimensions: output tiles, and chunks of output channels. A
// sum is never split between tasks, so the results do not depend on the thread count.
#pragma once

#include <nopad/ops/runtime/scalar.h>

namespace nopad {

/// Part of a layer's output. A tile is the smallest area that the layer computes at once, such as
/// a pixel, a Winograd tile or a row. Tiles are numbered across all images.
struct TileRange {
  int64_t first_tile, tile_count, first_chunk, end_chunk;
};

/// How a kernel prefers to be divided into tasks.
struct TaskHints {
  int64_t chunk_count = 1;
  int64_t tile_multiple = 1;     // the tile count that the kernel computes together
  int64_t min_tiles = 1;         // smaller tasks would reread the weights too often
  int64_t tasks_per_thread = 4;  // values above 1 allow dynamic load balancing
  int64_t scratch_bytes = 0;     // for each thread
};

class TaskGrid {
 public:
  /// Prefers splitting the tiles to splitting the chunks, and equally many tasks for each thread.
  TaskGrid(int64_t tile_count, const TaskHints& hints, int64_t thread_count)
      : tile_count_(tile_count),
        chunk_count_(hints.chunk_count),
        tile_multiple_(hints.tile_multiple),
        group_count_(ceil_div(tile_count, tile_multiple_)) {
    const int64_t target_size = thread_count == 1 ? 1 : hints.tasks_per_thread * thread_count;
    tile_splits_ = math::clamp<int64_t>(group_count_ / ceil_div(hints.min_tiles, tile_multiple_), 1,
                                        target_size);
    // Tasks that share their tiles each read the same input, so they only keep all threads busy.
    chunk_splits_ = math::min(ceil_div(thread_count, tile_splits_), chunk_count_);
    while (tile_splits_ < group_count_ && size() % thread_count != 0) ++tile_splits_;
  }

  int64_t size() const { return tile_splits_ * chunk_splits_; }

  TileRange operator[](int64_t index) const {
    const int64_t m = index / chunk_splits_, n = index % chunk_splits_;
    const int64_t first = m * group_count_ / tile_splits_ * tile_multiple_;
    const int64_t end =
        math::min((m + 1) * group_count_ / tile_splits_ * tile_multiple_, tile_count_);
    return {first, end - first, n * chunk_count_ / chunk_splits_,
            (n + 1) * chunk_count_ / chunk_splits_};
  }

 private:
  int64_t tile_count_, chunk_count_, tile_multiple_, group_count_, tile_splits_, chunk_splits_;
};

}  // namespace nopad
