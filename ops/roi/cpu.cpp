// CPU kernels: the forward pass of every ROI operator except roi_pool, and every backward pass.
#include <nopad/ops/roi/align/geometry.h>
#include <nopad/ops/roi/kernels.h>
#include <nopad/ops/roi/pool/geometry.h>
#include <nopad/ops/runtime/channel_blocks.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// One term of a bin's weighted sum along one axis.
template <typename T>
struct Tap {
  int pixel;
  T weight;
};

template <typename T>
struct TapList {
  Tap<T>* first;
  Tap<T>* past_last;

  const Tap<T>* begin() const { return first; }
  const Tap<T>* end() const { return past_last; }
  bool empty() const { return first == past_last; }
};

/// Per-thread scratch memory for the filter taps of each bin along one axis of a box. Samples that
/// share a pixel are merged into one tap, so a bin reads each pixel once.
template <typename T>
class TapTable {
 public:
  TapTable(Workspace& workspace, int bin_count, int max_window_size)
      : bin_count_(bin_count),
        // The 8 entries of padding prevent false sharing between threads.
        lists_per_thread_(int64_t{bin_count} + 8),
        taps_per_thread_(int64_t{bin_count} * max_window_size + 8),
        lists_(workspace.allocate<TapList<T>>(get_thread_count() * lists_per_thread_)),
        taps_(workspace.allocate<Tap<T>>(get_thread_count() * taps_per_thread_)) {}

  template <typename Axis>
  const TapList<T>* compute_taps(int thread, const Axis& axis, ClosedRange window) const {
    TapList<T>* lists = lists_ + thread * lists_per_thread_;
    Tap<T>* next = taps_ + thread * taps_per_thread_;
    for (int bin = 0; bin < bin_count_; ++bin) {
      Tap<T>* first = next;
      axis.for_each_weight(bin, window, [&](int pixel, T weight) {
        // Samples are in ascending order, so a repeated pixel is one of the last two taps.
        if (next - first >= 1 && next[-1].pixel == pixel) {
          next[-1].weight += weight;
        } else if (next - first >= 2 && next[-2].pixel == pixel) {
          next[-2].weight += weight;
        } else {
          *next++ = {pixel, weight};
        }
      });
      lists[bin] = {first, next};
    }
    return lists;
  }

 private:
  int bin_count_;
  int64_t lists_per_thread_, taps_per_thread_;
  TapList<T>* lists_;
  Tap<T>* taps_;
};

template <typename Sampler, typename T, typename acc_t>
void pool_bin(const RoiMeanForward<Sampler, T>& args, const FeatureMap<T>& feature,
              int64_t first_channel, TapList<acc_t> rows, TapList<acc_t> columns, acc_t divisor,
              T* output) {
  const int64_t stride = args.rois.input_channel_step() * feature.channel_stride;
  for_each_channel_block<acc_t>(args.rois.channels, stride == 1, [&]<typename Block>(Block block) {
    using V = typename Block::Value;
    const int64_t vector_stride = Block::kLanesPerVector > 1 ? Block::kLanesPerVector : stride;
    const int64_t offset = first_channel * feature.channel_stride + block.first * stride;
    V acc[Block::kVectorCount] = {};
    for (const Tap<acc_t>& row : rows) {
      for (const Tap<acc_t>& column : columns) {
        const V weight = broadcast<V>(row.weight * column.weight);
        const T* input = feature.get_pixel(row.pixel, column.pixel) + offset;
#pragma GCC unroll 8
        for (int i = 0; i < Block::kVectorCount; ++i) {
          acc[i] =
              multiply_add(weight, args.convert_input(load<V>(input + i * vector_stride)), acc[i]);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Block::kVectorCount; ++i)
      store(output + block[i], args.compute_mean(acc[i], divisor));
  });
}

template <typename Sampler, typename T>
void run(const RoiMeanForward<Sampler, T>& args, Workspace& workspace) {
  using acc_t = OpMath<T>;
  const Rois<T>& rois = args.rois;
  int max_height = 0, max_width = 0;
  for (int64_t i = 0; i < rois.feature_count(); ++i) {
    max_height = math::max(max_height, rois.features[i].height);
    max_width = math::max(max_width, rois.features[i].width);
  }
  const TapTable<acc_t> row_table(workspace, rois.bins_y, max_height);
  const TapTable<acc_t> column_table(workspace, rois.bins_x, max_width);

  parallel_tasks(rois.box_count, [&](int64_t box_index, int thread) {
    const auto roi = rois.project_box(args.sampler, box_index);
    if (roi.feature_index < 0) {
      T* output = args.output + rois.get_pooled_offset(roi.output_index, 0, 0);
      for (int64_t i = 0; i < rois.bin_count() * rois.channels; ++i)
        store(output + i, args.compute_mean(acc_t{}, 1));
      return;
    }
    const FeatureMap<T> feature = rois.features[roi.feature_index];
    const auto* rows = row_table.compute_taps(thread, roi.y, {0, feature.height - 1});
    const auto* columns = column_table.compute_taps(thread, roi.x, {0, feature.width - 1});
    for (int y = 0; y < rois.bins_y; ++y) {
      for (int x = 0; x < rois.bins_x; ++x) {
        pool_bin(args, feature, rois.get_first_input_channel(y, x), rows[y], columns[x],
                 roi.y.get_divisor(y) * roi.x.get_divisor(x),
                 args.output + rois.get_pooled_offset(roi.output_index, y, x));
      }
    }
  });
}

/// The height and width of a GradientTile. With 256 channels, its accumulators take 256 KiB of L2.
constexpr int kTileSize = 16;

/// The accumulators for one square tile of grad_input.
template <typename T>
struct GradientTile {
  int64_t feature_index;
  ClosedRange y, x;
  int64_t channels;
  T* acc;

  T* get_pixel(int row, int column) const {
    return acc + ((row - y.first) * int64_t{kTileSize} + column - x.first) * channels;
  }
};

template <bool use_argmax, typename Sampler, typename T, typename acc_t>
void accumulate_bin(const RoiBackward<Sampler, T>& args, const GradientTile<acc_t>& tile,
                    int64_t first_channel, TapList<acc_t> rows, TapList<acc_t> columns,
                    acc_t divisor, int64_t pooled_offset) {
  const int64_t stride = args.rois.input_channel_step();
  const FeatureMap<T>& feature = args.rois.features[tile.feature_index];
  for_each_channel_block<acc_t>(args.rois.channels, stride == 1, [&]<typename Block>(Block block) {
    using V = typename Block::Value;
    const int64_t vector_stride = Block::kLanesPerVector > 1 ? Block::kLanesPerVector : stride;
    V grads[Block::kVectorCount];
#pragma GCC unroll 8
    for (int i = 0; i < Block::kVectorCount; ++i) {
      grads[i] = load<V>(args.grad_output + pooled_offset + block[i]) * (1 / divisor);
    }
    for (const Tap<acc_t>& row : rows) {
      for (const Tap<acc_t>& column : columns) {
        const V weight = broadcast<V>(row.weight * column.weight);
        const auto index = static_cast<Bits<acc_t>>(feature.get_index(row.pixel, column.pixel));
        acc_t* acc = tile.get_pixel(row.pixel, column.pixel) + first_channel + block.first * stride;
#pragma GCC unroll 8
        for (int i = 0; i < Block::kVectorCount; ++i, acc += vector_stride) {
          V grad = grads[i];
          if constexpr (use_argmax) {
            const auto argmax = load<IndexVector<acc_t, V>>(args.argmax + pooled_offset + block[i]);
            grad = argmax == index ? grad : V{};
          }
          store(acc, multiply_add(weight, grad, load<V>(acc)));
        }
      }
    }
  });
}

template <typename Sampler, typename T, typename acc_t, typename Axis>
void accumulate_box(const RoiBackward<Sampler, T>& args, const GradientTile<acc_t>& tile,
                    const Roi<Axis>& roi, const TapList<acc_t>* rows,
                    const TapList<acc_t>* columns) {
  const Rois<T>& rois = args.rois;
  auto* accumulate = accumulate_bin<false, Sampler, T, acc_t>;
  if constexpr (std::is_same_v<Sampler, RoiPoolSampler>) {
    if (args.argmax != nullptr) accumulate = accumulate_bin<true, Sampler, T, acc_t>;
  }
  for (int y = 0; y < rois.bins_y; ++y) {
    if (rows[y].empty()) continue;
    for (int x = 0; x < rois.bins_x; ++x) {
      if (columns[x].empty()) continue;
      accumulate(args, tile, rois.get_first_input_channel(y, x), rows[y], columns[x],
                 roi.y.get_divisor(y) * roi.x.get_divisor(x),
                 rois.get_pooled_offset(roi.output_index, y, x));
    }
  }
}

/// Copies `tile` to grad_input. If `has_gradient` is false, stores zeros without reading it.
template <typename T, typename acc_t>
void store_tile(const GradientTile<acc_t>& tile, const FeatureMap<T>& feature, bool has_gradient) {
  const int64_t length = (tile.x.last - tile.x.first + 1) * tile.channels;
  for (int y = tile.y.first; y <= tile.y.last; ++y) {
    T* output = feature.get_pixel(y, tile.x.first);
    if (!has_gradient) {
      memset(static_cast<void*>(output), 0, length * sizeof(T));
      continue;
    }
    const acc_t* acc = tile.get_pixel(y, tile.x.first);
    int64_t i = 0;
    for (; i + kLanes<acc_t> <= length; i += kLanes<acc_t>)
      store(output + i, load<Vec<acc_t>>(acc + i));
    for (; i < length; ++i) store(output + i, acc[i]);
  }
}

ClosedRange get_tile_range(int64_t tile_index, int size) {
  const int first = static_cast<int>(tile_index) * kTileSize;
  return {first, math::min(first + kTileSize, size) - 1};
}

template <typename Sampler, typename T>
void run(const RoiBackward<Sampler, T>& args, Workspace& workspace) {
  using acc_t = OpMath<T>;
  const Rois<T>& rois = args.rois;
  auto* bounds = workspace.allocate<RoiBounds>(rois.box_count);
  for_each_index(workspace, rois.box_count, [&](int64_t box_index) {
    bounds[box_index] = rois.compute_bounds(rois.project_box(args.sampler, box_index));
  });

  auto* tile_offsets = workspace.allocate<int64_t>(rois.feature_count() + 1);
  tile_offsets[0] = 0;
  for (int64_t i = 0; i < rois.feature_count(); ++i) {
    tile_offsets[i + 1] = tile_offsets[i] + ceil_div(rois.features[i].height, kTileSize) *
                                                ceil_div(rois.features[i].width, kTileSize);
  }
  const int64_t tile_elements = rois.input_channels() * kTileSize * kTileSize;
  acc_t* scratch = workspace.allocate<acc_t>(get_thread_count() * tile_elements);
  const TapTable<acc_t> row_table(workspace, rois.bins_y, kTileSize);
  const TapTable<acc_t> column_table(workspace, rois.bins_x, kTileSize);

  parallel_tasks(tile_offsets[rois.feature_count()], [&](int64_t task, int thread) {
    const int64_t feature_index = find_segment(tile_offsets, rois.feature_count(), task);
    const FeatureMap<T>& feature = rois.features[feature_index];
    const int64_t tile_index = task - tile_offsets[feature_index];
    const int64_t tiles_x = ceil_div(feature.width, kTileSize);
    const GradientTile<acc_t> tile{feature_index,
                                   get_tile_range(tile_index / tiles_x, feature.height),
                                   get_tile_range(tile_index % tiles_x, feature.width),
                                   rois.input_channels(), scratch + thread * tile_elements};
    bool has_gradient = false;
    for (int64_t box_index = feature.box_begin; box_index < feature.box_end; ++box_index) {
      if (!bounds[box_index].overlaps(feature_index, tile.y, tile.x)) continue;
      if (!has_gradient) memset(tile.acc, 0, tile_elements * sizeof(acc_t));
      has_gradient = true;
      const auto roi = rois.project_box(args.sampler, box_index);
      accumulate_box(args, tile, roi, row_table.compute_taps(thread, roi.y, tile.y),
                     column_table.compute_taps(thread, roi.x, tile.x));
    }
    store_tile(tile, feature, has_gradient);
  });
}

}  // namespace

#include <nopad/ops/roi/instances.inc>

}  // namespace nopad
