#include <nopad/detection/graph/executor/subgraph_builder.h>

namespace nopad::detection {
namespace {

/// Fills in the buffers' lifetimes, and which layers read what the others write.
void link_layers(Subgraph& subgraph) {
  std::vector<std::vector<int64_t>> buffer_writers(subgraph.buffers.size());
  for (auto [index, layer] : std::views::enumerate(subgraph.layers)) {
    layer.cost = layer.layer->estimate_cost();
    for (const auto& [input, slice] : std::views::enumerate(layer.inputs)) {
      std::vector<int64_t>& writers = layer.writers.emplace_back();
      for (const int64_t writer : buffer_writers[slice.buffer]) {
        if (!subgraph.layers[writer].output.overlaps(slice)) continue;
        writers.push_back(writer);
        subgraph.layers[writer].readers.push_back({index, static_cast<size_t>(input)});
      }
      if (slice.channels > 0) subgraph.buffers[slice.buffer].last_user = index;
    }
    Buffer& buffer = subgraph.buffers[layer.output.buffer];
    if (buffer.first_writer < 0) buffer.first_writer = index;
    buffer.last_user = index;
    buffer_writers[layer.output.buffer].push_back(index);
  }
}

}  // namespace

SubgraphBuilder::Handle SubgraphBuilder::append(Entry entry) {
  values_.push_back(std::move(entry));
  return order_.emplace_back(std::ssize(values_) - 1);
}

SubgraphBuilder::Handle SubgraphBuilder::add_input(ValueId node, int64_t channels,
                                                   at::ScalarType dtype) {
  return append({Entry::kInput, node, channels, dtype});
}

SubgraphBuilder::Handle SubgraphBuilder::add_layer(ValueId node, LayerPtr layer,
                                                   std::vector<Handle> inputs, int64_t channels,
                                                   at::ScalarType dtype, bool accepts_slice) {
  return append({Entry::kLayer, node, channels, dtype, std::move(inputs), std::move(layer),
                 /*first_channel=*/0, accepts_slice});
}

SubgraphBuilder::Handle SubgraphBuilder::insert_layer(LayerPtr layer, Handle input, Handle reader,
                                                      int64_t channels, at::ScalarType dtype) {
  const Handle value = add_layer(values_[reader].node, std::move(layer), {input}, channels, dtype,
                                 /*accepts_slice=*/false);
  order_.pop_back();
  Handle base = input;
  while (values_[base].type == Entry::kSlice) base = values_[base].inputs.front();
  const bool is_computed = values_[base].type != Entry::kInput;
  order_.insert(std::ranges::find(order_, is_computed ? base : reader) + (is_computed ? 1 : 0),
                value);
  return value;
}

SubgraphBuilder::Handle SubgraphBuilder::add_slice(Handle input, int64_t first_channel,
                                                   int64_t channels) {
  const Entry& base = values_[input];
  return append({Entry::kSlice, base.node, channels, base.dtype, {input}, {}, first_channel});
}

SubgraphBuilder::Handle SubgraphBuilder::add_cat(ValueId node, std::vector<Handle> inputs) {
  int64_t channels = 0;
  for (const Handle input : inputs) channels += values_[input].channels;
  const at::ScalarType dtype = values_[inputs.front()].dtype;
  return append({Entry::kCat,
                 node,
                 channels,
                 dtype,
                 std::move(inputs),
                 {},
                 /*first_channel=*/0,
                 /*accepts_slice=*/true});
}

void SubgraphBuilder::set_layer(Handle value, LayerPtr layer, Handle first_input) {
  values_[value].layer = std::move(layer);
  values_[value].inputs.front() = first_input;
}

std::vector<BufferSlice> SubgraphBuilder::assign_slices(Subgraph& subgraph) const {
  constexpr int64_t kUnassigned = -1;
  std::vector<BufferSlice> slices(values_.size(), {kUnassigned, 0, 0});
  const auto add_buffer = [&](Handle handle) {
    const Entry& value = values_[handle];
    slices[handle] = {std::ssize(subgraph.buffers), 0, value.channels};
    subgraph.buffers.push_back({value.channels, value.dtype, value.node});
  };
  for (const auto& [handle, value] : std::views::enumerate(values_)) {
    if (value.type == Entry::kInput) add_buffer(handle);
  }
  subgraph.input_count = subgraph.buffers.size();
  // In reverse order, a `cat` has its slice before its inputs subdivide it.
  for (const auto& [handle, value] : std::views::enumerate(values_) | std::views::reverse) {
    if (slices[handle].buffer == kUnassigned && value.type != Entry::kSlice) add_buffer(handle);
    if (value.type != Entry::kCat) continue;
    BufferSlice slice = slices[handle];
    for (const Handle input : value.inputs) {
      slice.channels = values_[input].channels;
      if (can_place(input) && slices[input].buffer == kUnassigned) slices[input] = slice;
      slice.first_channel += slice.channels;
    }
  }
  for (const auto& [value, slice] : std::views::zip(values_, slices)) {
    if (value.type != Entry::kSlice) continue;
    const BufferSlice base = slices[value.inputs.front()];
    slice = {base.buffer, base.first_channel + value.first_channel, value.channels};
  }
  return slices;
}

void SubgraphBuilder::set_internal_dtype(at::ScalarType dtype, c10::ArrayRef<Handle> excluded) {
  Subgraph subgraph;
  const std::vector<BufferSlice> slices = assign_slices(subgraph);
  std::vector<bool> keeps_dtype(subgraph.input_count, true);
  keeps_dtype.resize(subgraph.buffers.size());
  for (const Handle value : excluded) keeps_dtype[slices[value].buffer] = true;
  for (auto [value, slice] : std::views::zip(values_, slices)) {
    if (!keeps_dtype[slice.buffer]) value.dtype = dtype;
  }
}

Subgraph SubgraphBuilder::build(Outputs outputs) const {
  Subgraph subgraph;
  const std::vector<BufferSlice> slices = assign_slices(subgraph);
  for (const Handle handle : order_) {
    const Entry& value = values_[handle];
    if (value.type == Entry::kLayer) {
      SubgraphLayer layer{value.layer, value.node, {}, slices[handle]};
      for (const Handle input : value.inputs) layer.inputs.push_back(slices[input]);
      subgraph.layers.push_back(std::move(layer));
    } else if (value.type == Entry::kCat) {
      BufferSlice target = slices[handle];
      for (const Handle input : value.inputs) {
        const BufferSlice source = slices[input];
        target.channels = source.channels;
        if (source.buffer != target.buffer || source.first_channel != target.first_channel)
          subgraph.layers.push_back(
              {make_copy_layer(source.channels), value.node, {source}, target});
        target.first_channel += target.channels;
      }
    }
  }
  for (const auto& [handle, is_dense] : outputs) {
    subgraph.outputs.push_back({slices[handle], is_dense});
    subgraph.buffers[slices[handle].buffer].is_output = true;
  }
  link_layers(subgraph);
  return subgraph;
}

}  // namespace nopad::detection
