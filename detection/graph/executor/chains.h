// Depth-first execution on the CPU.
//
// A chain is a sequence of layers that one task runs together on a band of rows. The task advances
// the last layer by a few rows at a time, and each earlier layer by as many as that needs. A buffer
// that only the chain uses becomes a ring buffer in the thread's scratch memory, and stays in the
// cache. Adjacent bands both compute the halo rows of such a buffer. A layer that writes any other
// buffer must compute exactly the rows of its band, so that no row is written twice.
#pragma once

#include <nopad/detection/graph/executor/subgraph.h>

namespace nopad::detection {

/// The layers [first_layer, end_layer). A stage of one layer is divided by tiles instead of bands.
struct Stage {
  int64_t first_layer, end_layer;
  int64_t row_alignment = 1;  // Bands start at multiples of this many rows of the last layer.
  int64_t step_rows = 0;      // the rows by which the last layer advances
  int64_t band_count = 1;

  bool is_chain() const { return end_layer - first_layer > 1; }
  bool contains(int64_t layer) const { return layer >= first_layer && layer < end_layer; }
  bool has_ring_buffer(const Buffer& buffer) const {
    return !buffer.is_output && contains(buffer.first_writer) && contains(buffer.last_user) &&
           is_chain();
  }
};

/// A subgraph with the geometry of each layer for one batch.
struct SizedSubgraph {
  /// Returns the rows of an input that the `rows` of a layer read. They are never empty or padding.
  RowRange get_input_rows(SubgraphLayer::Use use, int64_t image, RowRange rows) const;

  /// Returns the rows that `layer` computes for its readers below `end_layer`, which compute
  /// `reader_rows[reader - first_layer]`. If there is no such reader, it returns `band`.
  RowRange compute_needed_rows(int64_t layer, int64_t image, RowRange band,
                               c10::ArrayRef<RowRange> reader_rows, int64_t first_layer,
                               int64_t end_layer) const;

  const Subgraph& subgraph;
  const std::vector<LayerGeometry>& geometries;
};

/// Divides all layers into the stages for which a cost model predicts the least time.
std::vector<Stage> choose_stages(const SizedSubgraph& graph, int thread_count);

}  // namespace nopad::detection
