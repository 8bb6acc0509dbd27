// A subgraph is a sequence of consecutive layers whose values have planned memory.
#pragma once

#include <nopad/detection/graph/graph.h>
#include <nopad/detection/graph/layers/layers.h>

namespace nopad::detection {

/// A [pixels, channels] array that holds one value, or the channel slices of a `cat`.
struct Buffer {
  int64_t channels;
  at::ScalarType dtype;
  ValueId node;  // the node whose value fills the buffer, for error messages
  bool is_output = false;
  /// The indices of layers. An input of the subgraph has no writer.
  int64_t first_writer = -1, last_user = -1;

  bool is_input() const { return first_writer < 0; }
  int64_t pixel_bytes() const { return channels * static_cast<int64_t>(c10::elementSize(dtype)); }
};

/// The location of a value. A slice of 0 channels provides only its buffer's image sizes.
struct BufferSlice {
  int64_t buffer, first_channel, channels;

  bool overlaps(const BufferSlice& other) const {
    return buffer == other.buffer &&
           std::max(first_channel, other.first_channel) <
               std::min(first_channel + channels, other.first_channel + other.channels);
  }
};

struct SubgraphLayer {
  /// Input `input` of the layer with the index `layer`.
  struct Use {
    int64_t layer;
    size_t input;
  };

  LayerPtr layer;
  ValueId node;  // the graph node that the layer implements, alone or with other layers
  c10::SmallVector<BufferSlice, 2> inputs;
  BufferSlice output;
  LayerCost cost{};
  std::vector<Use> readers{};                   // of `output`, in ascending order
  std::vector<std::vector<int64_t>> writers{};  // the layers that write each input
};

struct Subgraph {
  struct Output {
    BufferSlice slice;
    bool is_dense;
  };

  std::vector<Buffer> buffers;  // The first `input_count` are the inputs.
  size_t input_count = 0;
  std::vector<SubgraphLayer> layers;
  std::vector<Output> outputs;
  c10::Device device = c10::kCPU;
  bool uses_cpu_kernels = true;
  /// For tests, overrides the planner: 0 forms no chains, and a positive value forms the longest
  /// ones, which advance by that many rows.
  std::optional<int64_t> forced_band_rows;

  int64_t count_pixel_bytes(const BufferSlice& slice) const {
    return slice.channels * static_cast<int64_t>(c10::elementSize(buffers[slice.buffer].dtype));
  }
};

}  // namespace nopad::detection
