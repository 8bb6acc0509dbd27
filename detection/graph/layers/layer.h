// The kernels of inference. A Layer is given its output, and its code path is chosen when the model
// loads. docs/graphs.md describes how layers are planned and scheduled.
#pragma once

#include <c10/util/SmallVector.h>

#include <nopad/ops/layers/conv/geometry.h>

namespace nopad {
class ResizedRows;
}

namespace nopad::detection {

/// A layer's sizes and tables for one batch.
struct LayerGeometry {
  c10::SmallVector<Layout, 2> inputs{};
  Layout output;
  std::vector<int64_t>
      tile_offsets{};  // Image i has the tiles [tile_offsets[i], tile_offsets[i + 1]).
  TaskHints hints{};
  ConvTable conv_table{};
  std::vector<Dim2> paddings{};  // of a pooling layer, at the top and left of each image
};

/// The arguments of a CPU layer for part of its output. All operands are arrays of 32-bit words.
struct LayerCall {
  const LayerGeometry& geometry;
  c10::SmallVector<FeatureView<const float>, 2> inputs;
  FeatureView<float> output;
  TileRange range;
  std::byte* scratch;
  bool may_bypass_cache;              // whether nontemporal stores could help
  const ResizedRows* resized_images;  // null unless the program preprocesses its input

  StridedRows<const float> get_input_row(size_t index, int64_t image, int64_t y) const;
  StridedRows<float> get_output_row(int64_t image, int64_t y) const;

  /// Calls `visit(image, tiles)` for each image in `range`. By default, a tile is a row.
  void for_each_image(c10::function_ref<void(int64_t, RowRange)> visit) const;
  /// Calls `visit(image, y, pixel_count)` for runs of pixels that start at row `y`, and are evenly
  /// spaced in all operands. Runs span several images only if `may_span_images`.
  void for_each_pixel_run(bool may_span_images,
                          c10::function_ref<void(int64_t, int64_t, int64_t)> visit) const;
};

/// Estimates from which the planner divides and orders the work.
struct LayerCost {
  double cycles_per_pixel = 0;  // for each output pixel
  int64_t weight_bytes = 0;
};

class Layer {
 public:
  virtual ~Layer() = default;

  /// Returns the output's image sizes, and throws if the `inputs` do not fit each other.
  virtual Layout infer_layout(c10::ArrayRef<Layout> inputs) const { return inputs.front(); }

  /// Computes the entire `output` on a GPU. It may be a channel slice.
  virtual void run_on_gpu(c10::ArrayRef<ImageBatch> inputs, const ImageBatch& output) const;

  // The other methods serve the CPU, where a layer computes any range of tiles on one thread.

  virtual void run(const LayerCall& call) const;
  virtual LayerCost estimate_cost() const { return {}; }

  /// Fills the `hints` and tables of `geometry`, whose other fields are set.
  virtual void prepare(LayerGeometry& /*geometry*/) const {}

  /// Returns the number of tiles in an output image of `size`, in row-major order.
  virtual int64_t count_tiles(Size size) const { return size.height; }
  /// Tiles start only at multiples of this many rows.
  virtual int64_t get_row_alignment() const { return 1; }

  /// Returns the rows of input `index` that the `rows` of output `image` read. The range may
  /// include padding. The default is nearest-neighbor resizing.
  virtual RowRange get_input_rows(const LayerGeometry& geometry, size_t index, int64_t image,
                                  RowRange rows) const;
  /// Returns whether an output row can read other rows of input `index`, at equal heights.
  virtual bool reads_halo(size_t /*index*/) const { return false; }
  /// Returns false if the layer cannot address ring buffers.
  virtual bool can_join_chain() const { return true; }
};

}  // namespace nopad::detection
