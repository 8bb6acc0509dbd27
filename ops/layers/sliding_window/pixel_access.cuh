// What all sliding-window kernels share: finding a pixel, loading its channels, and the epilogue.
#pragma once

#include <nopad/ops/layers/conv/scalar_activation.h>
#include <nopad/ops/layers/sliding_window/kernels.h>
#include <nopad/ops/runtime/interpolation.h>
#include <nopad/ops/runtime/vectorized_access.h>

namespace nopad {
namespace {

/// The consecutive channels that a thread keeps in registers.
inline constexpr int kVectorChannels = 8;
using ChannelVector = float[kVectorChannels];

/// An output pixel's image, and its position there.
struct PixelPosition {
  WindowImage image;
  int32_t y, x;

  __device__ int32_t get_residual_pixel() const {
    const ImageExtent &output = image.output, &residual = image.residual;
    return static_cast<int32_t>(residual.offset +
                                compute_nearest_index(y, residual.height, output.height) *
                                    residual.width +
                                compute_nearest_index(x, residual.width, output.width));
  }
};

__device__ __forceinline__ PixelPosition locate_pixel(const SlidingWindow& args, int32_t pixel) {
  if (args.images == nullptr) return {{{pixel, 1, 1}, {pixel, 1, 1}, {pixel, 1, 1}}, 0, 0};
  const WindowImage* images = args.images;
  const WindowImage image = images[partition_point(
      args.image_count - 1, [=](int32_t i) { return images[i + 1].output.offset <= pixel; })];
  const int32_t index = pixel - image.output.offset;
  return {image, index / image.output.width, index % image.output.width};
}

/// Calls `access(vector, first)` for the AlignedVectors that hold `count` channels of `pixel`, from
/// `channel` on. `first` is the index of the vector's first element among those channels.
template <typename Access>
__device__ __forceinline__ void for_each_vector(const DeviceRows& rows, int64_t pixel, int channel,
                                                int count, const Access& access) {
  const auto access_as = [&]<typename T>(T* values) {
    constexpr int kWidth = 16 / sizeof(T);
    T* start = values + pixel * rows.stride + channel;
    if (rows.is_aligned && count == kVectorChannels && channel % kVectorChannels == 0) {
#pragma unroll
      for (int i = 0; i < kVectorChannels; i += kWidth)
        access(reinterpret_cast<AlignedVector<T, kWidth>*>(start + i), i);
    } else {
#pragma unroll
      for (int i = 0; i < kVectorChannels; ++i) {
        if (i < count) access(reinterpret_cast<AlignedVector<T, 1>*>(start + i), i);
      }
    }
  };
  if (rows.dtype == DeviceRows::kFloat32) return access_as(static_cast<float*>(rows.values));
  if (rows.dtype == DeviceRows::kFloat16) return access_as(static_cast<c10::Half*>(rows.values));
  access_as(static_cast<c10::BFloat16*>(rows.values));
}

/// Sets the first `count` elements of `values`.
__device__ __forceinline__ void load_channels(const DeviceRows& rows, int64_t pixel, int channel,
                                              int count, ChannelVector& values) {
  for_each_vector(rows, pixel, channel, count,
                  [&]<typename T, int width>(AlignedVector<T, width>* source, int first) {
                    const AlignedVector<T, width> vector = *source;
#pragma unroll
                    for (int i = 0; i < width; ++i)
                      values[first + i] = static_cast<float>(vector.values[i]);
                  });
}

__device__ __forceinline__ void store_channels(const DeviceRows& rows, int64_t pixel, int channel,
                                               int count, const ChannelVector& values) {
  for_each_vector(rows, pixel, channel, count,
                  [&]<typename T, int width>(AlignedVector<T, width>* target, int first) {
                    AlignedVector<T, width> vector;
#pragma unroll
                    for (int i = 0; i < width; ++i)
                      vector.values[i] = static_cast<T>(values[first + i]);
                    *target = vector;
                  });
}

/// Adds the bias and the residual to `count` sums, applies the activation, and stores them. With
/// `is_approximate`, SiLU uses the hardware's exponential and reciprocal.
template <bool is_approximate>
__device__ __forceinline__ void run_epilogue(const SlidingWindow& args, int32_t pixel,
                                             int32_t residual_pixel, int channel, int count,
                                             ChannelVector& sums) {
  const auto add = [&](const ChannelVector& terms) {
#pragma unroll
    for (int i = 0; i < kVectorChannels; ++i) sums[i] += terms[i];
  };
  ChannelVector bias = {}, residual = {};
  if (args.bias.values != nullptr) load_channels(args.bias, 0, channel, count, bias);
  if (args.residual.values != nullptr)
    load_channels(args.residual, residual_pixel, channel, count, residual);
  add(bias);
  if (!args.residual_after_activation) add(residual);
  if (is_approximate && args.activation == Activation::kSilu) {
#pragma unroll
    for (float& sum : sums) sum = __fdividef(sum, 1 + __expf(-sum));
  } else if (args.activation != Activation::kNone) {
#pragma unroll
    for (float& sum : sums) sum = apply_activation(sum, args.activation);
  }
  if (args.residual_after_activation) add(residual);
  store_channels(args.output, pixel, channel, count, sums);
}

}  // namespace
}  // namespace nopad
