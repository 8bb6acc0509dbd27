// The tensor interface of the float32 and float64 CPU convolution kernels.
#pragma once

#include <nopad/ops/layers/conv/geometry.h>
#include <nopad/ops/layers/conv/groups.h>
#include <nopad/ops/layers/conv/kernel_selection.h>

namespace nopad {

/// Describes a feature map in a low-precision format. See Note [Quantized activations].
class QuantizedFormat {
 public:
  /// `weights` are those of all layers that read the feature map. They determine its channel
  /// scales.
  QuantizedFormat(ComputeType compute_type, at::TensorList weights);

  /// Returns the size of one pixel, in 32-bit words.
  int64_t get_record_words() const;
  const at::Tensor& channel_scales() const { return channel_scales_; }

  /// Converts `pixel_count` pixels on the calling thread.
  void quantize(int64_t pixel_count, StridedRows<const float> input,
                StridedRows<float> output) const;

 private:
  ComputeType compute_type_;
  at::Tensor channel_scales_;
};

/// A CPU convolution whose weight is packed once for many calls. Not differentiable.
class PackedConv {
 public:
  /// If `input_format`
  /// is set, the input must be in that format, whose type `select_input_type` has returned.
  PackedConv(const at::Tensor& weight, const std::optional<at::Tensor>& bias,
             const ops::ConvOptions& options, const ConvPreferences& preferences = {},
             std::optional<QuantizedFormat> input_format = {});

  /// Returns the format in which such a layer prefers its input, or kExact for float32.
  static ComputeType select_input_type(c10::IntArrayRef weight_shape,
                                       const ops::ConvOptions& options,
                                       const ConvPreferences& preferences);

  /// Returns a layer with the input format that the executor would give it, if it were the only
  /// reader of its input.
  static PackedConv with_preferred_input(const at::Tensor& weight,
                                         const std::optional<at::Tensor>& bias,
                                         const ops::ConvOptions& options,
                                         const ConvPreferences& preferences);

  /// Runs the layer on all threads. It quantizes `input` first if it has an input format.
  ImageBatch operator()(const ImageBatch& input, const ConvEpilogue& epilogue) const;

  /// The shape of the first partition. All partitions have its algorithm, and so its tiles.
  const ConvShape& shape() const { return partitions_.front().shape; }
  int64_t count_weight_bytes() const;

  /// `args` has the operands for all channels, and the plan, epilogue, range and scratch memory.
  /// In a grouped layer, each chunk of the range is a partition. See Note [Task kernels].
  template <typename T>
  void run_task(const Convolve<T>& args) const;
  template <typename T>
  TaskHints get_task_hints(const ConvPlan& plan) const;
  /// Returns whether to bypass the cache when writing `pixel_count` pixels to `output`.
  template <typename T>
  bool prefers_nontemporal_stores(FeatureView<T> output, int64_t pixel_count) const;

 private:
  struct PackedPartition : ConvGroups::Partition {
    at::Tensor weight{}, channel_scales{};
  };

  template <typename T>
  void run_partition(const PackedPartition& partition, Convolve<T> args) const;
  at::Tensor quantize_input(const at::Tensor& input) const;

  std::vector<int64_t> weight_shape_;
  ops::ConvOptions options_;
  std::vector<PackedPartition> partitions_;
  at::Tensor bias_;
  std::optional<QuantizedFormat> input_format_;
};

/// Calls `run(range, scratch)` for tasks that cover `tile_count` tiles, on all threads.
void run_parallel_tiles(int64_t tile_count, const TaskHints& hints,
                        c10::function_ref<void(const TileRange&, std::byte*)> run);

/// Returns a view of `tensor`, [pixels, channels]. It is null if `tensor` is undefined.
template <typename T>
FeatureView<T> view_features(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.data_ptr<std::remove_const_t<T>>(), tensor.stride(0)};
}

}  // namespace nopad
