#include <nopad/detection/graph/executor/schedule.h>

namespace nopad::detection {

/// A row of a batch. The row after an image's last one precedes the next image's first.
struct BatchRow {
  int64_t image, y;

  auto operator<=>(const BatchRow&) const = default;
};

/// The rows [begin, end), which may span several images. `end.y` is positive.
struct BatchRows {
  BatchRow begin, end;
};

class Schedule::Builder {
 public:
  Builder(Schedule& schedule, const SizedSubgraph& graph)
      : schedule_(&schedule), graph_(&graph), written_(graph.subgraph.layers.size()) {}

  void add_tile_tasks(const Stage& stage, int thread_count) {
    constexpr double kMinTaskCycles = 40'000;
    const int64_t layer = stage.first_layer;
    const LayerGeometry& geometry = graph_->geometries[layer];
    const int64_t tile_count = geometry.tile_offsets.back();
    const double cycles = graph_->subgraph.layers[layer].cost.cycles_per_pixel *
                          static_cast<double>(geometry.output.pixels());
    TaskHints hints = geometry.hints;
    hints.min_tiles =
        std::max(hints.min_tiles, static_cast<int64_t>(kMinTaskCycles / cycles * tile_count));
    const TaskGrid grid(tile_count, hints, thread_count);
    for (int64_t task = 0; task < grid.size(); ++task) {
      const TileRange range = grid[task];
      schedule_->calls_.push_back({layer, range});
      const BatchRows rows{find_tile_rows(layer, range.first_tile).begin,
                           find_tile_rows(layer, range.first_tile + range.tile_count - 1).end};
      finish_task(stage, rows);
    }
  }

  void add_band_tasks(const Stage& stage) {
    const Layout& layout = graph_->geometries[stage.end_layer - 1].output;
    // Returns the aligned row that is nearest to the start of band `index`.
    const auto find_boundary = [&](int64_t index) -> BatchRow {
      if (index == stage.band_count) return {layout.size(), 0};
      const int64_t pixel = layout.pixels() * index / stage.band_count;
      const int64_t image = find_segment(layout.offsets().data(), layout.size(), pixel);
      const auto [height, width] = layout.sizes()[image];
      const int64_t unit = stage.row_alignment * width;
      const int64_t y = (pixel - layout.offsets()[image] + unit / 2) / unit * stage.row_alignment;
      return y < height ? BatchRow{image, y} : BatchRow{image + 1, 0};
    };
    for (int64_t band = 0; band < stage.band_count; ++band) {
      const BatchRow begin = find_boundary(band), end = find_boundary(band + 1);
      if (begin == end) continue;
      std::vector<BatchRows> extents(stage.end_layer - stage.first_layer);
      for (BatchRow row = begin; row < end; row = {row.image + 1, 0}) {
        const int64_t end_y = row.image == end.image ? end.y : layout.sizes()[row.image].height;
        const std::vector<RowRange> totals = add_band_calls(stage, row.image, {row.y, end_y});
        for (auto [extent, total] : std::views::zip(extents, totals)) {
          if (row == begin) extent.begin = {row.image, total.begin};
          extent.end = {row.image, total.end};
        }
      }
      finish_task(stage, extents);
    }
  }

 private:
  /// The rows of a layer that each task of its stage writes, in ascending order.
  struct WrittenRows {
    int64_t first_task = 0;
    std::vector<BatchRows> rows;
  };

  /// Returns the aligned rows that contain `tile`.
  BatchRows find_tile_rows(int64_t layer, int64_t tile) const {
    const LayerGeometry& geometry = graph_->geometries[layer];
    const Layer& kernel = *graph_->subgraph.layers[layer].layer;
    const int64_t image = find_segment(geometry.tile_offsets.data(), geometry.output.size(), tile);
    const auto [height, width] = geometry.output.sizes()[image];
    const int64_t alignment = kernel.get_row_alignment();
    const int64_t y =
        (tile - geometry.tile_offsets[image]) / kernel.count_tiles({alignment, width}) * alignment;
    return {{image, y}, {image, std::min(y + alignment, height)}};
  }

  /// Sets `rows` to what each layer of `stage` computes for `band`.
  void compute_layer_rows(const Stage& stage, int64_t image, RowRange band,
                          std::vector<RowRange>& rows) const {
    rows.resize(stage.end_layer - stage.first_layer);
    for (int64_t layer = stage.end_layer - 1; layer >= stage.first_layer; --layer) {
      rows[layer - stage.first_layer] =
          graph_->compute_needed_rows(layer, image, band, rows, stage.first_layer, stage.end_layer);
    }
  }

  /// Adds the calls for a `band` of one image. Returns the rows that each layer computes.
  std::vector<RowRange> add_band_calls(const Stage& stage, int64_t image, RowRange band) {
    std::vector<RowRange> totals, needed;
    compute_layer_rows(stage, image, band, totals);
    std::vector<RowRange> remaining = totals;
    for (int64_t y = band.begin; y < band.end; y += stage.step_rows) {
      compute_layer_rows(stage, image, {y, std::min(y + stage.step_rows, band.end)}, needed);
      for (int64_t layer = stage.first_layer; layer < stage.end_layer; ++layer) {
        int64_t& next_row = remaining[layer - stage.first_layer].begin;
        const RowRange rows{next_row, needed[layer - stage.first_layer].end};
        if (rows.size() <= 0) continue;
        add_row_call(layer, image, rows);
        grow_ring_buffer(stage, layer, image, rows, remaining);
        next_row = rows.end;
      }
    }
    return totals;
  }

  void add_row_call(int64_t layer, int64_t image, RowRange rows) {
    const LayerGeometry& geometry = graph_->geometries[layer];
    const Layer& kernel = *graph_->subgraph.layers[layer].layer;
    const int64_t width = geometry.output.sizes()[image].width;
    const int64_t first_tile = kernel.count_tiles({rows.begin, width});
    schedule_->calls_.push_back(
        {layer,
         {geometry.tile_offsets[image] + first_tile,
          kernel.count_tiles({rows.end, width}) - first_tile, 0, geometry.hints.chunk_count}});
  }

  /// Makes a ring buffer large enough that writing `rows` overwrites no row that is still needed.
  void grow_ring_buffer(const Stage& stage, int64_t layer, int64_t image, RowRange rows,
                        const std::vector<RowRange>& remaining) {
    const SubgraphLayer& writer = graph_->subgraph.layers[layer];
    if (!stage.has_ring_buffer(graph_->subgraph.buffers[writer.output.buffer])) return;
    for (const SubgraphLayer::Use use : writer.readers) {
      const RowRange unread = remaining[use.layer - stage.first_layer];
      if (unread.size() > 0)
        rows.begin = std::min(rows.begin, graph_->get_input_rows(use, image, unread).begin);
    }
    int64_t& ring_rows = schedule_->ring_rows_[writer.output.buffer];
    ring_rows = std::max(ring_rows, rows.size());
  }

  /// Turns the calls since the previous task into a task. `extents` has the rows of each layer.
  void finish_task(const Stage& stage, c10::ArrayRef<BatchRows> extents) {
    c10::SmallVector<TaskGraph::TaskRange, 8> dependencies;
    for (int64_t layer = stage.first_layer; layer < stage.end_layer; ++layer) {
      const BatchRows rows = extents[layer - stage.first_layer];
      if (written_[layer].rows.empty()) written_[layer].first_task = schedule_->tasks_.size();
      written_[layer].rows.push_back(rows);
      const auto& writers = graph_->subgraph.layers[layer].writers;
      for (size_t input = 0; input < writers.size(); ++input) {
        for (const int64_t writer : writers[input]) {
          if (!stage.contains(writer))
            dependencies.push_back(find_writing_tasks(writer, get_read_rows({layer, input}, rows)));
        }
      }
    }
    schedule_->tasks_.add_task(dependencies);
    schedule_->call_offsets_.push_back(schedule_->calls_.size());
  }

  BatchRows get_read_rows(SubgraphLayer::Use use, BatchRows rows) const {
    const auto [begin, end] = rows;
    const RowRange first = graph_->get_input_rows(use, begin.image, {begin.y, begin.y + 1});
    const RowRange last = graph_->get_input_rows(use, end.image, {end.y - 1, end.y});
    return {{begin.image, first.begin}, {end.image, last.end}};
  }

  TaskGraph::TaskRange find_writing_tasks(int64_t layer, BatchRows rows) const {
    const auto& [first_task, written] = written_[layer];
    const auto first = std::ranges::upper_bound(written, rows.begin, {}, &BatchRows::end);
    const auto end = std::ranges::lower_bound(written, rows.end, {}, &BatchRows::begin);
    return {first_task + (first - written.begin()), first_task + (end - written.begin())};
  }

  Schedule* schedule_;
  const SizedSubgraph* graph_;
  std::vector<WrittenRows> written_;  // for each layer
};

Schedule::Schedule(const SizedSubgraph& graph, c10::ArrayRef<Stage> stages,
                   c10::IntArrayRef completed_stage_counts, int thread_count)
    : ring_rows_(graph.subgraph.buffers.size()) {
  Builder builder(*this, graph);
  for (const auto& [stage, completed_count] : std::views::zip(stages, completed_stage_counts)) {
    tasks_.add_stage(completed_count);
    if (stage.is_chain()) {
      builder.add_band_tasks(stage);
    } else {
      builder.add_tile_tasks(stage, thread_count);
    }
  }
}

}  // namespace nopad::detection
