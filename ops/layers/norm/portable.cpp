#include <cmath>

#include <nopad/ops/layers/norm/kernels.h>
#include <nopad/ops/layers/segment_reduce/row_partition.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE double to_double(T value) {
  return static_cast<OpMath<T>>(value);
}

/// Returns the value in the segment's first row, which SumDeviations subtracts from the input.
template <typename T>
NOPAD_INLINE double get_pivot(const Chunks& chunks, const T* input, int64_t segment,
                              int64_t channel) {
  const int64_t row = chunks.offsets[segment];
  return row < chunks.offsets[segment + 1] ? to_double(input[row * chunks.channels + channel]) : 0;
}

template <bool is_backward, typename T>
NOPAD_INLINE void sum_slice(const SumDeviations<T>& args, const ChunkSlice& slice) {
  const int64_t channels = args.chunks.channels;
  double pivots[kSliceChannels], first_order[kSliceChannels], second_order[kSliceChannels];
  for (int64_t i = 0; i < slice.channels(); ++i) {
    pivots[i] = get_pivot(args.chunks, args.input, slice.segment, slice.first_channel + i);
    first_order[i] = second_order[i] = 0;
  }
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    const int64_t start = row * channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) {
      const double deviation = to_double(args.input[start + i]) - pivots[i];
      const double factor = is_backward ? to_double(args.grad_output[start + i]) : deviation;
      first_order[i] += factor;
      second_order[i] += factor * deviation;
    }
  }
  double* sums = args.sums + 2 * slice.chunk * channels + slice.first_channel;
  for (int64_t i = 0; i < slice.channels(); ++i) {
    sums[i] = first_order[i];
    sums[channels + i] = second_order[i];
  }
}

template <typename T>
void run(const SumDeviations<T>& args, Workspace& workspace) {
  for_each_index(
      workspace, count_slices(args.chunks),
      [=] NOPAD_DEVICE(int64_t index) {
        const ChunkSlice slice = get_slice(args.chunks, index);
        args.grad_output != nullptr ? sum_slice<true>(args, slice) : sum_slice<false>(args, slice);
      },
      kSlicesPerTask);
}

/// One group of channels in one segment (range of pixels). `sum(0, c)` and `sum(1, c)` are the two
/// results of SumDeviations for channel c.
template <typename T>
struct ChannelGroup {
  NOPAD_INLINE ChannelGroup(const NormParams<T>& norm, int64_t index)
      : norm(norm),
        segment(index / norm.group_count),
        first_channel(index % norm.group_count * (norm.chunks.channels / norm.group_count)),
        end_channel(first_channel + norm.chunks.channels / norm.group_count),
        row_count(
            math::max<double>(norm.chunks.offsets[segment + 1] - norm.chunks.offsets[segment], 1)),
        mean(norm.moments[2 * index]),
        variance(norm.moments[2 * index + 1]) {}

  NOPAD_INLINE double element_count() const { return row_count * (end_channel - first_channel); }
  NOPAD_INLINE double inverse_std() const { return 1 / sqrt(variance + norm.eps); }
  NOPAD_INLINE double weight(int64_t c) const { return norm.weight ? norm.weight[c] : 1; }
  NOPAD_INLINE double pivot(int64_t c) const {
    return get_pivot(norm.chunks, norm.input, segment, c);
  }
  NOPAD_INLINE double& sum(int64_t order, int64_t c) const {
    return norm.sums[(2 * segment + order) * norm.chunks.channels + c];
  }

  /// Stores the coefficients of (input - mean) * scale + shift. `center` is `mean` rounded to
  /// acc_t, and the stored shift compensates for that rounding error.
  NOPAD_INLINE void write_affine(int64_t c, double scale, double shift, double grad_scale) const {
    using acc_t = OpMath<T>;
    const int64_t index = segment * norm.chunks.channels + c;
    const acc_t center = static_cast<acc_t>(mean);
    norm.affine.center[index] = center;
    norm.affine.scale[index] = static_cast<acc_t>(scale);
    norm.affine.shift[index] = static_cast<acc_t>(shift + (center - mean) * scale);
    norm.affine.grad_scale[index] = static_cast<acc_t>(grad_scale);
  }

  const NormParams<T>& norm;
  int64_t segment, first_channel, end_channel;
  double row_count;
  double &mean, &variance;
};

template <typename T>
NOPAD_INLINE void compute_moments(const ChannelGroup<T>& group) {
  const auto channel_mean = [&](int64_t c) {
    return group.pivot(c) + group.sum(0, c) / group.row_count;
  };
  double sum_of_means = 0;
  for (int64_t c = group.first_channel; c < group.end_channel; ++c) sum_of_means += channel_mean(c);
  const double mean = sum_of_means / (group.end_channel - group.first_channel);
  double squares = 0;
  for (int64_t c = group.first_channel; c < group.end_channel; ++c) {
    const double channel_squares =
        group.sum(1, c) - group.sum(0, c) * group.sum(0, c) / group.row_count;
    squares += math::max(channel_squares, 0.0) +
               group.row_count * (channel_mean(c) - mean) * (channel_mean(c) - mean);
  }
  group.mean = mean;
  group.variance = squares / group.element_count();
}

template <typename T>
NOPAD_INLINE void compute_affine(const ComputeNormAffine<T>& args, int64_t index) {
  const ChannelGroup<T> group(args.norm, index);
  if (!args.norm.is_frozen) compute_moments(group);
  const double inverse_std = group.inverse_std();
  for (int64_t c = group.first_channel; c < group.end_channel; ++c) {
    group.write_affine(c, group.weight(c) * inverse_std, args.bias ? args.bias[c] : 0,
                       /*grad_scale=*/0);
  }
}

template <typename T>
NOPAD_INLINE void compute_affine(const ComputeNormBackwardAffine<T>& args, int64_t index) {
  const ChannelGroup<T> group(args.norm, index);
  const double inverse_std = group.inverse_std();
  double grad_sum = 0, grad_dot_normalized = 0;
  for (int64_t c = group.first_channel; c < group.end_channel; ++c) {
    group.sum(1, c) =
        (group.sum(1, c) - (group.mean - group.pivot(c)) * group.sum(0, c)) * inverse_std;
    if (args.norm.is_frozen) continue;
    grad_sum += group.weight(c) * group.sum(0, c);
    grad_dot_normalized += group.weight(c) * group.sum(1, c);
  }
  for (int64_t c = group.first_channel; c < group.end_channel; ++c) {
    group.write_affine(c, -grad_dot_normalized * inverse_std * inverse_std / group.element_count(),
                       -grad_sum * inverse_std / group.element_count(),
                       group.weight(c) * inverse_std);
  }
}

/// Runs ComputeNormAffine or ComputeNormBackwardAffine.
template <typename Args>
void run(const Args& args, Workspace& workspace) {
  for_each_index(workspace, args.norm.chunks.segment_count * args.norm.group_count,
                 [=] NOPAD_DEVICE(int64_t index) { compute_affine(args, index); });
}

template <bool is_backward, typename T>
NOPAD_INLINE void apply_affine(const ApplyChannelAffine<T>& args, const ChunkSlice& slice) {
  using acc_t = OpMath<T>;
  // Local copies cannot alias `args.output`, so the compiler can vectorize the loop below.
  acc_t center[kSliceChannels], scale[kSliceChannels], shift[kSliceChannels],
      grad_scale[kSliceChannels];
  for (int64_t i = 0; i < slice.channels(); ++i) {
    const int64_t index = slice.segment * args.chunks.channels + slice.first_channel + i;
    center[i] = args.affine.center[index];
    scale[i] = args.affine.scale[index];
    shift[i] = args.affine.shift[index];
    grad_scale[i] = args.affine.grad_scale[index];
  }
  for (int64_t row = slice.first_row; row < slice.end_row; ++row) {
    const int64_t start = row * args.chunks.channels + slice.first_channel;
    for (int64_t i = 0; i < slice.channels(); ++i) {
      acc_t value = (static_cast<acc_t>(args.input[start + i]) - center[i]) * scale[i] + shift[i];
      if constexpr (is_backward)
        value += static_cast<acc_t>(args.grad_output[start + i]) * grad_scale[i];
      args.output[start + i] = value;
    }
  }
}

template <typename T>
void run(const ApplyChannelAffine<T>& args, Workspace& workspace) {
  for_each_index(
      workspace, count_slices(args.chunks),
      [=] NOPAD_DEVICE(int64_t index) {
        const ChunkSlice slice = get_slice(args.chunks, index);
        args.grad_output != nullptr ? apply_affine<true>(args, slice)
                                    : apply_affine<false>(args, slice);
      },
      kSlicesPerTask);
}

}  // namespace

NOPAD_FLOAT_KERNELS(SumDeviations)
NOPAD_FLOAT_KERNELS(ComputeNormAffine)
NOPAD_FLOAT_KERNELS(ComputeNormBackwardAffine)
NOPAD_FLOAT_KERNELS(ApplyChannelAffine)

}  // namespace nopad
