// The CUDA kernels of Note [Sliding windows on a GPU]. Except in the implicit GEMM, each thread
// computes vectors of channels of one output pixel, in float32.
#include <cmath>

#include <nopad/ops/layers/sliding_window/implicit_gemm.cuh>

namespace nopad {
namespace {

/// Sets `results` to the depthwise convolution or the pooling of `count` channels.
template <WindowOp op>
__device__ __forceinline__ void reduce_window(const SlidingWindow& args,
                                              const PixelPosition& position, int channel, int count,
                                              ChannelVector& results) {
  const ImageExtent& input = position.image.input;
  int pixel_count = 0;
#pragma unroll
  for (float& result : results) result = op == WindowOp::kMaxPool ? -INFINITY : 0.0F;
  for (int tap_y = 0; tap_y < args.kernel.y; ++tap_y) {
    const int y = position.y * args.stride.y - args.padding.y + tap_y * args.dilation.y;
    if (y < 0 || y >= input.height) continue;
    for (int tap_x = 0; tap_x < args.kernel.x; ++tap_x) {
      const int x = position.x * args.stride.x - args.padding.x + tap_x * args.dilation.x;
      if (x < 0 || x >= input.width) continue;
      ++pixel_count;
      ChannelVector values = {}, weights = {};
      load_channels(args.input, input.offset + y * input.width + x, channel, count, values);
      if constexpr (op == WindowOp::kDepthwiseConv)
        load_channels(args.weight, tap_y * args.kernel.x + tap_x, channel, count, weights);
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) {
        if constexpr (op == WindowOp::kDepthwiseConv) {
          results[i] = fmaf(values[i], weights[i], results[i]);
        } else if constexpr (op == WindowOp::kAveragePool) {
          results[i] += values[i];
        } else if (is_new_maximum(values[i], results[i])) {
          results[i] = values[i];
        }
      }
    }
  }
  if constexpr (op == WindowOp::kAveragePool) {
#pragma unroll
    for (float& result : results) result /= static_cast<float>(pixel_count);
  }
}

/// Loads the input channels that an upsampling or a pixel shuffle moves to `position`.
template <WindowOp op>
__device__ __forceinline__ void load_moved_channels(const SlidingWindow& args,
                                                    const PixelPosition& position, int channel,
                                                    int count, ChannelVector& results) {
  const int factor = args.stride.x;
  Int2 source{position.y / factor, position.x / factor};
  if constexpr (op == WindowOp::kDepthToSpace)
    channel += (position.y % factor * factor + position.x % factor) * args.output_channels;
  if constexpr (op == WindowOp::kSpaceToDepth) {
    const int block_index = channel / args.input_channels;
    source = {position.y * factor + block_index / factor,
              position.x * factor + block_index % factor};
    channel %= args.input_channels;
  }
  const ImageExtent& input = position.image.input;
  if (source.y < input.height && source.x < input.width)
    load_channels(args.input, input.offset + source.y * input.width + source.x, channel, count,
                  results);
}

/// 1 << `log2_threads` consecutive threads share a pixel, and each takes `width` channels at a
/// time.
template <WindowOp op>
__global__ void __launch_bounds__(kBlockThreads, 2)
    direct_kernel(const __grid_constant__ SlidingWindow args, int log2_threads, int width) {
  for (const int64_t index : GridStrideRange<1>(int64_t{args.output_pixels} << log2_threads)) {
    const auto pixel = static_cast<int32_t>(index >> log2_threads);
    const PixelPosition position = locate_pixel(args, pixel);
    for (int channel = static_cast<int>(index & ((1 << log2_threads) - 1)) * width;
         channel < args.output_channels; channel += width << log2_threads) {
      const int count = math::min(args.output_channels - channel, width);
      ChannelVector results = {};
      if constexpr (op < WindowOp::kUpsample) {
        reduce_window<op>(args, position, channel, count, results);
      } else {
        load_moved_channels<op>(args, position, channel, count, results);
      }
      if constexpr (op == WindowOp::kDepthwiseConv) {
        run_epilogue<false>(args, pixel, position.get_residual_pixel(), channel, count, results);
      } else {
        store_channels(args.output, pixel, channel, count, results);
      }
    }
  }
}

template <WindowOp op>
void launch_direct(const SlidingWindow& args, Workspace& workspace) {
  // A vector must not span two input pixels.
  const int width = op == WindowOp::kSpaceToDepth && args.input_channels % kVectorChannels != 0
                        ? 1
                        : kVectorChannels;
  int log2_threads = 0;
  while ((2 << log2_threads) <= kWarpSize && (width << (log2_threads + 1)) <= args.output_channels)
    ++log2_threads;
  launch<1>(workspace, int64_t{args.output_pixels} << log2_threads, direct_kernel<op>, args,
            log2_threads, width);
}

void run(const SlidingWindow& args, Workspace& workspace) {
  switch (args.op) {
    case WindowOp::kConv:
      if (args.input.dtype == DeviceRows::kFloat16)
        return launch_implicit_gemm<c10::Half>(args, workspace);
      if (args.input.dtype == DeviceRows::kBfloat16)
        return launch_implicit_gemm<c10::BFloat16>(args, workspace);
      return launch_implicit_gemm<float>(args, workspace);
    case WindowOp::kDepthwiseConv:
      return launch_direct<WindowOp::kDepthwiseConv>(args, workspace);
    case WindowOp::kMaxPool:
      return launch_direct<WindowOp::kMaxPool>(args, workspace);
    case WindowOp::kAveragePool:
      return launch_direct<WindowOp::kAveragePool>(args, workspace);
    case WindowOp::kUpsample:
      return launch_direct<WindowOp::kUpsample>(args, workspace);
    case WindowOp::kSpaceToDepth:
      return launch_direct<WindowOp::kSpaceToDepth>(args, workspace);
    case WindowOp::kDepthToSpace:
      return launch_direct<WindowOp::kDepthToSpace>(args, workspace);
  }
}

void run(const QueryGpuCapabilities& args, Workspace& /*workspace*/) {
  constexpr int kAmpere = 80;
  *args.result = {get_kernel_ptx_version(implicit_gemm_kernel<float, 0, true>) >= kAmpere,
                  get_multiprocessor_count()};
}

}  // namespace

NOPAD_KERNEL(SlidingWindow)
NOPAD_KERNEL(QueryGpuCapabilities)

}  // namespace nopad
