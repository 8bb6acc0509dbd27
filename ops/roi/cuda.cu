// CUDA kernels: the forward pass of every ROI operator except roi_pool, and every backward pass.
#include <nopad/ops/roi/align/geometry.h>
#include <nopad/ops/roi/kernels.h>
#include <nopad/ops/roi/pool/geometry.h>
#include <nopad/ops/roi/warp_channels.cuh>

namespace nopad {
namespace {

/// Allows 128 registers per thread. By default, ptxas targets a higher occupancy and spills.
[[maybe_unused]] constexpr int kMinBlocksPerSm = 2;

template <typename T, typename Axis>
__device__ T compute_weight(const Axis& axis, int bin, int pixel) {
  T sum = 0;
  axis.for_each_weight(bin, {pixel, pixel}, [&](int /*pixel*/, T weight) { sum += weight; });
  return sum;
}

/// The weights for a range of indices along one axis. Each lane of a warp computes one weight.
template <typename T, typename WeightFunction>
class WarpWeights {
 public:
  __device__ WarpWeights(ClosedRange range, WeightFunction function)
      : range_(range), function_(function), cached_weight_(compute_lane_weight(range.first)) {}

  /// Calls `visit(index, weight)` for the positive weights, in order. Every lane must call this.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for (int base = range_.first; base <= range_.last; base += kWarpSize) {
      const T weight = base == range_.first ? cached_weight_ : compute_lane_weight(base);
      for_each_lane_where(weight > 0, [&](int lane) {
        visit(base + lane, __shfl_sync(kFullWarpMask, weight, lane));
      });
    }
  }

 private:
  __device__ T compute_lane_weight(int base) const {
    return base + lane_id() <= range_.last ? function_(base + lane_id()) : 0;
  }

  ClosedRange range_;
  WeightFunction function_;
  T cached_weight_;  // covers the first 32 indices, which is nearly always the entire range
};

/// Maps a pixel to its weight in `bin`.
template <typename T, typename Axis>
struct PixelWeight {
  Axis axis;
  int bin;
  __device__ T operator()(int pixel) const { return compute_weight<T>(axis, bin, pixel); }
};

/// Maps a bin to the weight of `pixel` in that bin, divided by the bin's sample count.
template <typename T, typename Axis>
struct BinWeight {
  Axis axis;
  int pixel;
  __device__ T operator()(int bin) const {
    return compute_weight<T>(axis, bin, pixel) / axis.get_divisor(bin);
  }
};

template <int vec_size, typename Sampler, typename T>
__global__ void __launch_bounds__(kBlockThreads, kMinBlocksPerSm)
    roi_mean_kernel(RoiMeanForward<Sampler, T> args,
                    const Roi<SamplerAxis<Sampler, T>>* projected) {
  using acc_t = OpMath<T>;
  using Weights = WarpWeights<acc_t, PixelWeight<acc_t, SamplerAxis<Sampler, T>>>;
  const Rois<T>& rois = args.rois;
  for (const int64_t index :
       GridStrideRange</*threads_per_item=*/kWarpSize>(rois.box_count * rois.bin_count())) {
    const BinIndex bin = unravel_bin_index(rois, index);
    const auto roi = projected[bin.box_index];
    const FeatureMap<T> feature = rois.features[math::max<int64_t>(roi.feature_index, 0)];
    const bool is_valid = roi.feature_index >= 0;
    const Weights rows(is_valid ? roi.y.get_pixel_range(bin.y) : ClosedRange{}, {roi.y, bin.y});
    const Weights columns(is_valid ? roi.x.get_pixel_range(bin.x) : ClosedRange{}, {roi.x, bin.x});
    const int64_t stride = vec_size > 1 ? 1 : rois.input_channel_step() * feature.channel_stride;
    const int64_t offset =
        vec_size > 1 ? 0 : rois.get_first_input_channel(bin.y, bin.x) * feature.channel_stride;
    const acc_t divisor = roi.y.get_divisor(bin.y) * roi.x.get_divisor(bin.x);
    T* output = args.output + rois.get_pooled_offset(roi.output_index, bin.y, bin.x);
    for (int64_t base = 0; base < rois.channels; base += kChannelsPerPass) {
      acc_t acc[kChannelsPerLane] = {};
      rows.for_each([&](int y, acc_t weight_y) {
        columns.for_each([&](int x, acc_t weight_x) {
          const T* input = feature.get_pixel(y, x) + offset;
          for_each_lane_vector<vec_size>(base, rois.channels, [&](int reg, int64_t channel) {
            const auto vector = AlignedVector<T, vec_size>::load(input + channel * stride);
#pragma unroll
            for (int i = 0; i < vec_size; ++i) {
              const acc_t value = args.convert_input(static_cast<acc_t>(vector.values[i]));
              acc[reg + i] = std::fma(weight_y * weight_x, value, acc[reg + i]);
            }
          });
        });
      });
      for_each_lane_vector<vec_size>(base, rois.channels, [&](int reg, int64_t channel) {
        AlignedVector<T, vec_size> vector;
#pragma unroll
        for (int i = 0; i < vec_size; ++i)
          vector.values[i] = static_cast<T>(args.compute_mean(acc[reg + i], divisor));
        vector.store(output + channel);
      });
    }
  }
}

template <typename Sampler, typename T>
void run(const RoiMeanForward<Sampler, T>& args, Workspace& workspace) {
  const auto kernel = can_vectorize(args.rois, args.output)
                          ? roi_mean_kernel<kMaxVectorWidth<T>, Sampler, T>
                          : roi_mean_kernel<1, Sampler, T>;
  launch</*threads_per_item=*/kWarpSize>(workspace, args.rois.box_count * args.rois.bin_count(),
                                         kernel, args,
                                         project_boxes(args.rois, args.sampler, workspace));
}

/// Accumulates kChannelsPerPass channels of one pixel of grad_input, from `first_channel`.
template <int vec_size, typename Sampler, typename T>
class PixelGradient {
  using acc_t = OpMath<T>;
  using Axis = SamplerAxis<Sampler, T>;

 public:
  __device__ PixelGradient(const Rois<T>& rois, int y, int x, int64_t index, int64_t first_channel)
      : y_(y),
        x_(x),
        index_(static_cast<Bits<acc_t>>(index)),
        first_channel_(first_channel),
        channels_(rois.input_channels()) {}

  /// Every lane of the warp must call this.
  __device__ __forceinline__ void add_box(const RoiBackward<Sampler, T>& args,
                                          const Roi<Axis>& roi) {
    const WarpWeights<acc_t, BinWeight<acc_t, Axis>> rows({0, args.rois.bins_y - 1}, {roi.y, y_});
    const WarpWeights<acc_t, BinWeight<acc_t, Axis>> columns({0, args.rois.bins_x - 1},
                                                             {roi.x, x_});
    rows.for_each([&](int bin_y, acc_t weight_y) {
      columns.for_each([&](int bin_x, acc_t weight_x) {
        add_bin(args, roi.output_index, bin_y, bin_x, weight_y * weight_x);
      });
    });
  }

  __device__ __forceinline__ void store(T* pixel) const {
    for_each_lane_vector<vec_size>(first_channel_, channels_, [&](int reg, int64_t channel) {
      AlignedVector<T, vec_size> vector;
#pragma unroll
      for (int i = 0; i < vec_size; ++i) vector.values[i] = static_cast<T>(acc_[reg + i]);
      vector.store(pixel + channel);
    });
  }

 private:
  __device__ __forceinline__ void add_bin(const RoiBackward<Sampler, T>& args, int64_t row,
                                          int bin_y, int bin_x, acc_t weight) {
    const Rois<T>& rois = args.rois;
    const int64_t offset = rois.get_pooled_offset(row, bin_y, bin_x);
    for_each_lane_vector<vec_size>(first_channel_, channels_, [&](int reg, int64_t channel) {
      if (vec_size == 1 && rois.position_sensitive) {
        // Each input channel belongs to exactly one bin.
        const int64_t pooled_channel = channel / rois.bin_count();
        const int64_t bin = channel - pooled_channel * rois.bin_count();
        if (bin != rois.get_first_input_channel(bin_y, bin_x)) return;
        channel = pooled_channel;
      }
      const auto vector = AlignedVector<T, vec_size>::load(args.grad_output + offset + channel);
#pragma unroll
      for (int i = 0; i < vec_size; ++i) {
        if (args.argmax != nullptr && args.argmax[offset + channel + i] != index_) continue;
        acc_[reg + i] = std::fma(weight, static_cast<acc_t>(vector.values[i]), acc_[reg + i]);
      }
    });
  }

  int y_, x_;
  Bits<acc_t> index_;
  int64_t first_channel_, channels_;
  acc_t acc_[kChannelsPerLane] = {};
};

template <int vec_size, typename Sampler, typename T>
__global__ void __launch_bounds__(kBlockThreads, kMinBlocksPerSm)
    roi_backward_kernel(RoiBackward<Sampler, T> args, const Roi<SamplerAxis<Sampler, T>>* projected,
                        const RoiBounds* bounds) {
  const Rois<T>& rois = args.rois;
  const FeatureMap<T>* features = rois.features;
  for (const int64_t pixel : GridStrideRange</*threads_per_item=*/kWarpSize>(rois.pixel_count)) {
    const int64_t feature_index = partition_point(
        rois.feature_count() - 1, [=](int64_t i) { return features[i + 1].pixel_offset <= pixel; });
    const FeatureMap<T> feature = features[feature_index];
    const int64_t index = pixel - feature.pixel_offset;
    const auto y = static_cast<int>(index / feature.width);
    const auto x = static_cast<int>(index - int64_t{y} * feature.width);
    for (int64_t channel = 0; channel < rois.input_channels(); channel += kChannelsPerPass) {
      PixelGradient<vec_size, Sampler, T> gradient(rois, y, x, index, channel);
      // The lanes test 32 boxes in parallel, then the warp adds the overlapping ones in order.
      for (int64_t base = feature.box_begin; base < feature.box_end; base += kWarpSize) {
        const int64_t box = base + lane_id();
        const bool overlaps =
            box < feature.box_end && bounds[box].overlaps(feature_index, {y, y}, {x, x});
        for_each_lane_where(overlaps,
                            [&](int lane) { gradient.add_box(args, projected[base + lane]); });
      }
      gradient.store(feature.get_pixel(y, x));
    }
  }
}

template <typename Sampler, typename T>
void run(const RoiBackward<Sampler, T>& args, Workspace& workspace) {
  const Rois<T> rois = args.rois;
  const auto* projected = project_boxes(rois, args.sampler, workspace);
  auto* bounds = workspace.allocate<RoiBounds>(rois.box_count);
  for_each_index(workspace, rois.box_count,
                 [=] NOPAD_DEVICE(int64_t i) { bounds[i] = rois.compute_bounds(projected[i]); });
  const auto kernel = can_vectorize(rois, args.grad_output)
                          ? roi_backward_kernel<kMaxVectorWidth<T>, Sampler, T>
                          : roi_backward_kernel<1, Sampler, T>;
  launch</*threads_per_item=*/kWarpSize>(workspace, rois.pixel_count, kernel, args, projected,
                                         bounds);
}

}  // namespace

#include <nopad/ops/roi/instances.inc>

}  // namespace nopad
