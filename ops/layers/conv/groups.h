#pragma once

#include <ATen/core/Tensor.h>

#include <nopad/ops/layers.h>
#include <nopad/ops/layers/conv/kernels.h>

namespace nopad {

/// Splits a grouped convolution into partitions, each of which is one ungrouped or depthwise kernel
/// call. Groups with too few channels to fill a SIMD vector are merged into one partition with a
/// block-diagonal weight. One NaN input therefore makes all output channels of its partition NaN.
class ConvGroups {
 public:
  struct Partition {
    ConvShape shape;  // `shape.config` is left for the caller to select
    int64_t first_input_channel, first_output_channel;
  };

  ConvGroups(c10::IntArrayRef weight_shape, const ops::ConvOptions& options);

  bool is_depthwise() const { return is_depthwise_; }
  const std::vector<Partition>& partitions() const { return partitions_; }

  /// Returns the partition's weight, [outputs, inputs (1 if depthwise), height, width].
  at::Tensor extract_weight(const Partition& partition, const at::Tensor& weight) const;

  /// The inverse of `extract_weight`: copies the diagonal blocks of `source` into `weight`.
  void insert_weight(const Partition& partition, const at::Tensor& source,
                     const at::Tensor& weight) const;

 private:
  int64_t count_groups(const Partition& partition) const;

  int64_t outputs_per_group_;
  bool is_depthwise_;
  std::vector<Partition> partitions_;
};

}  // namespace nopad
