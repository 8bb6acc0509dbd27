#pragma once

#include <map>

#include <nopad/detection/graph/executor/subgraph.h>

namespace nopad::detection {

/// Collects layers and views, and assigns their values to buffers. The inputs of a channel `cat`
/// become slices of its buffer, so that their layers write the result directly.
class SubgraphBuilder {
 public:
  /// Identifies a value within the subgraph.
  using Handle = int64_t;

  Handle add_input(ValueId node, int64_t channels, at::ScalarType dtype);
  /// `layer` may be null until `set_layer` is called. Unless `accepts_slice`, it needs a buffer of
  /// its own.
  Handle add_layer(ValueId node, LayerPtr layer, std::vector<Handle> inputs, int64_t channels,
                   at::ScalarType dtype, bool accepts_slice = true);
  /// Like `add_layer`, but the layer runs as early as possible, directly after the layer that
  /// completes `input`. If `input` needs no layer, it runs directly before the one for `reader`.
  Handle insert_layer(LayerPtr layer, Handle input, Handle reader, int64_t channels,
                      at::ScalarType dtype);
  Handle add_slice(Handle input, int64_t first_channel, int64_t channels);
  Handle add_cat(ValueId node, std::vector<Handle> inputs);

  /// Sets the layer that computes `value`, and its first input.
  void set_layer(Handle value, LayerPtr layer, Handle first_input);
  /// Returns whether a `cat` could have `value` written into its buffer.
  bool can_place(Handle value) const { return values_[value].accepts_slice; }
  at::ScalarType get_dtype(Handle value) const { return values_[value].dtype; }
  size_t size() const { return values_.size(); }

  /// Pairs of a value and whether it is dense.
  using Outputs = c10::ArrayRef<std::pair<Handle, bool>>;

  /// Gives `dtype` to each value whose buffer holds no input and none of the `excluded` values.
  void set_internal_dtype(at::ScalarType dtype, c10::ArrayRef<Handle> excluded);
  Subgraph build(Outputs outputs) const;

 private:
  struct Entry {
    enum Type : uint8_t { kInput, kLayer, kSlice, kCat };

    Type type;
    ValueId node;
    int64_t channels;
    at::ScalarType dtype;
    std::vector<Handle> inputs{};
    LayerPtr layer{};
    int64_t first_channel = 0;  // of a kSlice
    bool accepts_slice = false;
  };

  Handle append(Entry entry);
  std::vector<BufferSlice> assign_slices(Subgraph& subgraph) const;

  std::vector<Entry> values_;
  std::vector<Handle> order_;  // the execution order
};

}  // namespace nopad::detection
