#include <nopad/ops/roi/pool/geometry.h>
#include <nopad/ops/roi/warp_channels.cuh>

namespace nopad {
namespace {

template <int vec_size, typename T>
__global__ void __launch_bounds__(kBlockThreads)
    roi_max_kernel(RoiMaxForward<T> args, const Roi<RoiPoolAxis<OpMath<T>>>* projected) {
  using acc_t = OpMath<T>;
  const Rois<T>& rois = args.rois;
  for (const int64_t index :
       GridStrideRange</*threads_per_item=*/kWarpSize>(rois.box_count * rois.bin_count())) {
    const BinIndex bin = unravel_bin_index(rois, index);
    const auto roi = projected[bin.box_index];
    const FeatureMap<T> feature = rois.features[math::max<int64_t>(roi.feature_index, 0)];
    const ClosedRange rows = roi.feature_index < 0 ? ClosedRange{} : roi.y.get_pixel_range(bin.y);
    const ClosedRange columns = roi.x.get_pixel_range(bin.x);
    const int64_t stride = vec_size > 1 ? 1 : feature.channel_stride;
    const int64_t offset = rois.get_pooled_offset(roi.output_index, bin.y, bin.x);
    for (int64_t base = 0; base < rois.channels; base += kChannelsPerPass) {
      acc_t maxima[kChannelsPerLane];
      Bits<acc_t> indices[kChannelsPerLane];
#pragma unroll
      for (int i = 0; i < kChannelsPerLane; ++i) {
        maxima[i] = rows.empty() || columns.empty() ? 0 : -INFINITY;
        indices[i] = static_cast<Bits<acc_t>>(feature.get_index(rows.first, columns.first));
      }
      for (int y = rows.first; y <= rows.last; ++y) {
        for (int x = columns.first; x <= columns.last; ++x) {
          for_each_lane_vector<vec_size>(base, rois.channels, [&](int reg, int64_t channel) {
            const auto vector =
                AlignedVector<T, vec_size>::load(feature.get_pixel(y, x) + channel * stride);
#pragma unroll
            for (int i = 0; i < vec_size; ++i) {
              const auto value = static_cast<acc_t>(vector.values[i]);
              if (!is_new_maximum(value, maxima[reg + i])) continue;
              maxima[reg + i] = value;
              indices[reg + i] = static_cast<Bits<acc_t>>(feature.get_index(y, x));
            }
          });
        }
      }
      for_each_lane_vector<vec_size>(base, rois.channels, [&](int reg, int64_t channel) {
        AlignedVector<T, vec_size> vector;
#pragma unroll
        for (int i = 0; i < vec_size; ++i) {
          vector.values[i] = static_cast<T>(maxima[reg + i]);
          if (args.output == nullptr) args.argmax[offset + channel + i] = indices[reg + i];
        }
        if (args.output != nullptr) vector.store(args.output + offset + channel);
      });
    }
  }
}

template <typename T>
void run(const RoiMaxForward<T>& args, Workspace& workspace) {
  const auto kernel = can_vectorize(args.rois, args.output) ? roi_max_kernel<kMaxVectorWidth<T>, T>
                                                            : roi_max_kernel<1, T>;
  launch</*threads_per_item=*/kWarpSize>(workspace, args.rois.box_count * args.rois.bin_count(),
                                         kernel, args,
                                         project_boxes(args.rois, RoiPoolSampler{}, workspace));
}

}  // namespace

NOPAD_FLOAT_KERNELS(RoiMaxForward)

}  // namespace nopad
