// Loads and stores of a pixel's channels as 16-byte vectors, where alignment allows.
#pragma once

#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// `width` channels that one instruction loads or stores.
template <typename T, int width>
struct alignas(sizeof(T) * width) AlignedVector {
  T values[width];

  NOPAD_INLINE static AlignedVector load(const T* source) {
    return *reinterpret_cast<const AlignedVector*>(source);
  }
  NOPAD_INLINE void store(T* target) const { *reinterpret_cast<AlignedVector*>(target) = *this; }
};

/// A weighted sum of AlignedVectors, accumulated in type acc_t.
template <typename acc_t, int width>
struct VectorAccumulator {
  acc_t values[width] = {};

  template <typename T>
  NOPAD_INLINE void add(const T* source, acc_t weight = 1) {
    const auto vector = AlignedVector<T, width>::load(source);
    for (int i = 0; i < width; ++i) values[i] += weight * static_cast<acc_t>(vector.values[i]);
  }

  template <typename T>
  NOPAD_INLINE void store(T* target) const {
    AlignedVector<T, width> vector;
    for (int i = 0; i < width; ++i) vector.values[i] = static_cast<T>(values[i]);
    vector.store(target);
  }
};

/// One thread writes the vectors that start at channels `first`, `first + stride`, and so on.
struct ChannelRange {
  int64_t first, stride;
};

template <int width, typename Args>
void write_pixels_vectorized(const Args& args, Workspace& workspace) {
  // Up to 8 consecutive threads share a pixel, and together write one 128-byte cache line per
  // iteration. Looping over the other channels amortizes each thread's coordinate computation.
  int log2_threads = 0;
  while (log2_threads < 3 && (width << (log2_threads + 1)) <= args.channels) ++log2_threads;
  for_each_index(workspace, args.output_pixels << log2_threads, [=] NOPAD_DEVICE(int64_t index) {
    const int64_t lane = index & ((1 << log2_threads) - 1);
    write_pixel<width>(args, index >> log2_threads,
                       ChannelRange{lane * width, int64_t{width} << log2_threads});
  });
}

/// Calls the including kernel's `write_pixel<width>(args, pixel, channel_range)` for each pixel of
/// `args.output`. `sources` are the input pointers whose alignment is checked; they must have the
/// output's channel count and an element size at most the output's. `stride_bits` is the bitwise OR
/// of the pixel strides that may differ from that count.
template <typename Args, typename... T>
void write_pixels(const Args& args, Workspace& workspace, int64_t stride_bits,
                  const T*... sources) {
  constexpr int kWidth = 16 / sizeof(*args.output);
  const uintptr_t addresses =
      (reinterpret_cast<uintptr_t>(args.output) | ... | reinterpret_cast<uintptr_t>(sources));
  if ((args.channels | stride_bits) % kWidth == 0 && addresses % 16 == 0) {
    write_pixels_vectorized<kWidth>(args, workspace);
  } else {
    write_pixels_vectorized<1>(args, workspace);
  }
}

}  // namespace
}  // namespace nopad
