#include <unistd.h>

#include <numeric>

#include <nopad/detection/graph/executor/chains.h>

namespace nopad::detection {
namespace {

constexpr int64_t kMaxChainLayers = 16, kMaxRowAlignment = 16;
constexpr int64_t kStepPixels = 400;  // Smaller calls waste too much of the GEMM's last row tile.
constexpr double kCallCycles = 700, kStageCycles = 1500;

double get_l2_cache_bytes() {
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10);
  return static_cast<double>(bytes);
}

/// Returns the cycles that a core loses on each byte that it streams from a working set of
/// `thread_bytes` for each thread.
double estimate_stall_cycles(double thread_bytes, int thread_count) {
  constexpr double kL3CacheBytes = 12 << 20, kL3Cycles = 0.04, kMemoryCycles = 0.12;
  const double l2_fraction = thread_bytes / get_l2_cache_bytes();
  if (thread_bytes * thread_count > kL3CacheBytes) return kMemoryCycles;
  return kL3Cycles * std::clamp(2 * l2_fraction - 1.4, 0.0, 1.0);
}

bool have_equal_heights(const Layout& first, const Layout& second) {
  return first == second ||
         std::ranges::equal(first.sizes(), second.sizes(), {}, &Size::height, &Size::height);
}

/// Extends a chain backward from its last layer, and estimates the cycles that it saves. The halos
/// and ring buffers are sampled in the middle of the largest image.
class ChainCandidate {
 public:
  ChainCandidate(const SizedSubgraph& graph, int64_t end_layer, int64_t row_alignment,
                 int thread_count)
      : graph_(&graph),
        thread_count_(thread_count),
        stage_{end_layer, end_layer, row_alignment},
        min_first_layer_(std::max<int64_t>(end_layer - kMaxChainLayers, 0)),
        max_first_layer_(end_layer - 2),
        layout_(&graph.geometries[end_layer - 1].output) {
    const std::vector<Size>& sizes = layout_->sizes();
    image_ = std::ranges::max_element(sizes, {}, &Size::pixels) - sizes.begin();
    const auto [height, width] = sizes[image_];
    // A layer that reduces each row has a width of 1, but its input does not.
    const Size input_size = graph.geometries[end_layer - 1].inputs.front().sizes()[image_];
    const int64_t row_pixels = input_size.height == height ? input_size.width : width;
    stage_.step_rows = round_up(
        graph.subgraph.forced_band_rows.value_or(ceil_div(kStepPixels, row_pixels)), row_alignment);
    const int64_t first_row = height / 2 / stage_.step_rows * stage_.step_rows;
    sample_ = {first_row, std::min(first_row + stage_.step_rows, height)};
    for (const Size& size : sizes) {
      step_count_ += ceil_div(size.height, stage_.step_rows);
      band_limit_ += ceil_div(size.height, row_alignment);
    }
  }

  /// Prepends the previous layer. Returns false if no longer chain can run at this alignment.
  bool extend() {
    if (stage_.first_layer == min_first_layer_) return false;
    const int64_t index = stage_.first_layer - 1;
    const SubgraphLayer& layer = graph_->subgraph.layers[index];
    if (!layer.layer->can_join_chain()) return false;
    const Buffer& buffer = graph_->subgraph.buffers[layer.output.buffer];
    const bool has_reader = !layer.readers.empty() && layer.readers[0].layer < stage_.end_layer;
    const bool is_band_aligned =
        has_reader ? are_readers_band_aligned(layer)
                   : have_equal_heights(graph_->geometries[index].output, *layout_);
    const int64_t alignment = layer.layer->get_row_alignment();
    const bool is_misaligned = is_band_aligned && stage_.row_alignment % alignment != 0;
    if (is_misaligned) required_alignment_ = std::lcm(stage_.row_alignment, alignment);
    if (is_misaligned) return false;
    if (!is_band_aligned) {
      if (!has_reader || buffer.is_output || buffer.last_user >= stage_.end_layer) return false;
      max_first_layer_ = std::min(max_first_layer_, buffer.first_writer);
    }
    stage_.first_layer = index;
    is_band_aligned_[get_slot(index)] = is_band_aligned;
    rows_[get_slot(index)] = graph_->compute_needed_rows(index, image_, sample_, rows_,
                                                         min_first_layer_, stage_.end_layer);
    add_costs(index, has_reader);
    return true;
  }

  /// Returns the alignment with which `extend` would have continued, or 0.
  int64_t required_alignment() const { return required_alignment_; }
  bool is_valid() const { return stage_.first_layer <= max_first_layer_; }

  /// Returns the stage with its best band count, and the cycles that it saves on all threads.
  std::pair<Stage, double> evaluate() const {
    Stage stage = stage_;
    const auto layer_count = static_cast<double>(stage.end_layer - stage.first_layer);
    if (graph_->subgraph.forced_band_rows) {
      stage.band_count = std::min<int64_t>(band_limit_, int64_t{2} * thread_count_);
      return {stage, layer_count * layer_count};
    }
    const double stall_cycles = estimate_stall_cycles(working_set_bytes_, thread_count_);
    double gain = saved_stall_cycles_ - stall_cycles * cached_bytes_ - call_cycles_;
    if (thread_count_ == 1) return {stage, gain};
    // Fewer bands compute fewer halos twice, but leave less work that an idle thread can take over.
    constexpr int64_t kMaxBandsPerThread = 4;
    constexpr double kSpeedVariation = 0.05;
    double min_loss = HUGE_VAL;
    for (int64_t bands = 1; bands <= kMaxBandsPerThread; bands *= 2) {
      const int64_t count = std::min(band_limit_, bands * thread_count_);
      const double loss = halo_cycles_ * static_cast<double>(count - 1) +
                          work_cycles_ * kSpeedVariation * (1.0 / bands - 1.0 / kMaxBandsPerThread);
      if (loss < min_loss) std::tie(min_loss, stage.band_count) = std::pair(loss, count);
    }
    const double imbalance = 1.0 * round_up(band_limit_, thread_count_) / band_limit_ - 1;
    gain += kStageCycles * thread_count_ * (layer_count - 1);
    return {stage, gain - min_loss - work_cycles_ * imbalance};
  }

 private:
  /// Returns the index of `layer` in `rows_` and `is_band_aligned_`.
  int64_t get_slot(int64_t layer) const { return layer - min_first_layer_; }

  /// Returns whether all readers in the chain compute the band's rows, and read only those.
  bool are_readers_band_aligned(const SubgraphLayer& layer) const {
    return std::ranges::all_of(layer.readers, [&](SubgraphLayer::Use use) {
      if (use.layer >= stage_.end_layer) return true;
      const LayerGeometry& geometry = graph_->geometries[use.layer];
      return is_band_aligned_[get_slot(use.layer)] &&
             !graph_->subgraph.layers[use.layer].layer->reads_halo(use.input) &&
             have_equal_heights(geometry.inputs[use.input], geometry.output);
    });
  }

  void add_costs(int64_t index, bool has_reader) {
    const SubgraphLayer& layer = graph_->subgraph.layers[index];
    const LayerGeometry& geometry = graph_->geometries[index];
    const Buffer& buffer = graph_->subgraph.buffers[layer.output.buffer];
    const auto [height, width] = geometry.output.sizes()[image_];
    const auto pixels = static_cast<double>(geometry.output.pixels());
    const double cycles = layer.cost.cycles_per_pixel * pixels;
    work_cycles_ += cycles;
    const auto rows = static_cast<double>(rows_[get_slot(index)].size());
    const double band_rows = 1.0 * sample_.size() * height / layout_->sizes()[image_].height;
    halo_cycles_ += std::max(rows - band_rows, 0.0) * width * layer.cost.cycles_per_pixel;

    // On average, half of a call's last group of tiles is wasted.
    const auto calls = static_cast<double>(std::min(
        step_count_, layout_->size() * ceil_div(height, layer.layer->get_row_alignment())));
    const double tile_cycles = cycles / static_cast<double>(geometry.tile_offsets.back());
    call_cycles_ += calls * (kCallCycles + tile_cycles * (geometry.hints.tile_multiple - 1) / 2);

    // Outside a chain, a layer rereads its weights for every few hundred pixels.
    constexpr double kBlockPixels = 288;
    const auto weight_bytes = static_cast<double>(layer.cost.weight_bytes);
    const auto slice_bytes = static_cast<double>(graph_->subgraph.count_pixel_bytes(layer.output));
    working_set_bytes_ += weight_bytes + std::min(rows, band_rows + 2) * width * slice_bytes;
    cached_bytes_ += weight_bytes * calls;
    saved_stall_cycles_ +=
        weight_bytes * pixels / kBlockPixels * estimate_stall_cycles(weight_bytes, 1);

    // A layer's input, output and residual share the cache, so its output has a third of it.
    const double buffer_bytes = pixels * static_cast<double>(buffer.pixel_bytes());
    double saved_bytes = has_reader ? pixels * slice_bytes : 0;
    if (index == buffer.first_writer && stage_.has_ring_buffer(buffer)) {
      // The largest buffers determine the peak memory, which is worth a little time too.
      constexpr double kLargeBufferBytes = 2 << 20, kFootprintCycles = 0.3;
      saved_stall_cycles_ += kFootprintCycles * std::max(buffer_bytes - kLargeBufferBytes, 0.0);
      saved_bytes += buffer_bytes;
    }
    cached_bytes_ += saved_bytes;
    saved_stall_cycles_ +=
        saved_bytes * estimate_stall_cycles(3 * buffer_bytes / thread_count_, thread_count_);
  }

  const SizedSubgraph* graph_;
  int thread_count_;
  Stage stage_;
  int64_t min_first_layer_;
  int64_t max_first_layer_;  // The chain must contain all writers of its ring buffers.
  const Layout* layout_;     // of the last layer
  int64_t image_ = 0, step_count_ = 0, band_limit_ = 0, required_alignment_ = 0;
  RowRange sample_;
  std::array<RowRange, kMaxChainLayers> rows_{};
  std::array<bool, kMaxChainLayers> is_band_aligned_{};
  double work_cycles_ = 0, halo_cycles_ = 0, call_cycles_ = 0, saved_stall_cycles_ = 0;
  double working_set_bytes_ = 0, cached_bytes_ = 0;  // The latter counts each access.
};

}  // namespace

RowRange SizedSubgraph::get_input_rows(SubgraphLayer::Use use, int64_t image, RowRange rows) const {
  const LayerGeometry& geometry = geometries[use.layer];
  const RowRange range =
      subgraph.layers[use.layer].layer->get_input_rows(geometry, use.input, image, rows);
  const int64_t height = geometry.inputs[use.input].sizes()[image].height;
  const int64_t begin = std::clamp<int64_t>(range.begin, 0, height - 1);
  return {begin, std::clamp(range.end, begin + 1, height)};
}

RowRange SizedSubgraph::compute_needed_rows(int64_t layer, int64_t image, RowRange band,
                                            c10::ArrayRef<RowRange> reader_rows,
                                            int64_t first_layer, int64_t end_layer) const {
  RowRange rows{INT64_MAX, 0};
  for (const SubgraphLayer::Use use : subgraph.layers[layer].readers) {
    if (use.layer >= end_layer) break;
    const RowRange read = get_input_rows(use, image, reader_rows[use.layer - first_layer]);
    rows = {std::min(rows.begin, read.begin), std::max(rows.end, read.end)};
  }
  if (rows.end == 0) return band;
  const int64_t alignment = subgraph.layers[layer].layer->get_row_alignment();
  return {rows.begin / alignment * alignment,
          std::min(round_up(rows.end, alignment), geometries[layer].output.sizes()[image].height)};
}

std::vector<Stage> choose_stages(const SizedSubgraph& graph, int thread_count) {
  // Dynamic programming: `best[end]` is the last stage of the best division of the layers below it.
  struct Division {
    Stage last_stage;
    double gain;
  };
  const int64_t layer_count = std::ssize(graph.subgraph.layers);
  const bool allows_chains =
      graph.subgraph.uses_cpu_kernels && graph.subgraph.forced_band_rows != 0;
  std::vector<Division> best(layer_count + 1);
  for (int64_t end = 1; end <= layer_count; ++end) {
    best[end] = {{end - 1, end}, best[end - 1].gain};
    for (int64_t alignment = 1; allows_chains && alignment > 0 && alignment <= kMaxRowAlignment;) {
      ChainCandidate chain(graph, end, alignment, thread_count);
      while (chain.extend()) {
        if (!chain.is_valid()) continue;
        const auto [stage, gain] = chain.evaluate();
        const double total_gain = best[stage.first_layer].gain + gain;
        if (total_gain > best[end].gain) best[end] = {stage, total_gain};
      }
      alignment = chain.required_alignment();
    }
  }
  std::vector<Stage> stages;
  for (int64_t end = layer_count; end > 0; end = stages.back().first_layer)
    stages.push_back(best[end].last_stage);
  std::ranges::reverse(stages);
  return stages;
}

}  // namespace nopad::detection
