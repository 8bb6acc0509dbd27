// The channel loop of the CUDA ROI kernels. A warp processes one bin or pixel, and its lanes access
// adjacent vectors of channels, so that every load and store is coalesced.
#pragma once

#include <nopad/ops/roi/geometry.h>
#include <nopad/ops/runtime/vectorized_access.h>

namespace nopad {
namespace {

/// One pass of the channel loop keeps this many channels in registers, per lane and per warp.
inline constexpr int kChannelsPerLane = 8;
inline constexpr int kChannelsPerPass = kChannelsPerLane * kWarpSize;

template <typename T>
inline constexpr int kMaxVectorWidth = sizeof(T) == 1 ? kChannelsPerLane : 16 / sizeof(T);

/// Calls `visit(register_index, channel)` for the first element of each vector that this lane
/// processes in the pass that starts at `first_channel`.
template <int vec_size, typename Visit>
__device__ __forceinline__ void for_each_lane_vector(int64_t first_channel, int64_t channels,
                                                     const Visit& visit) {
#pragma unroll
  for (int reg = 0; reg < kChannelsPerLane; reg += vec_size) {
    const int64_t channel = first_channel + (reg * kWarpSize + lane_id() * vec_size);
    if (channel < channels) visit(reg, channel);
  }
}

/// `pooled` is the output or its gradient.
template <typename T>
bool can_vectorize(const Rois<T>& rois, const void* pooled) {
  return rois.is_input_aligned && !rois.position_sensitive &&
         rois.channels % kMaxVectorWidth<T> == 0 && reinterpret_cast<uintptr_t>(pooled) % 16 == 0;
}

/// Maps each box to its feature map coordinates once, instead of once per bin or pixel.
template <typename T, typename Sampler>
const Roi<SamplerAxis<Sampler, T>>* project_boxes(const Rois<T>& rois, Sampler sampler,
                                                  Workspace& workspace) {
  auto* projected = workspace.allocate<Roi<SamplerAxis<Sampler, T>>>(rois.box_count);
  for_each_index(workspace, rois.box_count, [=] NOPAD_DEVICE(int64_t box_index) {
    projected[box_index] = rois.project_box(sampler, box_index);
  });
  return projected;
}

struct BinIndex {
  int64_t box_index;
  int y, x;
};

template <typename T>
__device__ BinIndex unravel_bin_index(const Rois<T>& rois, int64_t index) {
  const int64_t box_index = index / rois.bin_count();
  const auto bin = static_cast<int>(index - box_index * rois.bin_count());
  return {box_index, bin / rois.bins_x, bin % rois.bins_x};
}

}  // namespace
}  // namespace nopad
