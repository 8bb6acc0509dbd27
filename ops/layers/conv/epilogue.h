// The convolution epilogue: adds the bias and the residual, applies the activation, and stores.
// With at most a ReLU, it runs on the GEMM's accumulators. Other activations need more registers
// than are left, so the sums are staged in L1, and the epilogue runs on many of them at once.
#pragma once

#include <nopad/ops/layers/conv/activation.h>
#include <nopad/ops/layers/conv/output_tiles.h>
#include <nopad/ops/runtime/interpolation.h>

namespace nopad {
namespace {

/// Pointers to channel 0 of an output pixel and of its residual.
template <typename T>
struct OutputPixel {
  T* output;
  const T* residual;
};

template <typename T>
NOPAD_INLINE void store_nontemporal(T* destination, Vec<T> values) {
#if defined(__AVX512F__)
  _mm512_stream_ps(reinterpret_cast<float*>(destination), cast_bits<__m512>(values));
#elif defined(__AVX2__)
  _mm256_stream_ps(reinterpret_cast<float*>(destination), cast_bits<__m256>(values));
#else
  store(destination, values);
#endif
}

/// Every GEMM pads its columns to at most a multiple of this. Arm's float16 needs pairs of vectors.
#ifdef __aarch64__
template <typename T>
inline constexpr int kMinPanelWidth = 2 * kLanes<T>;
#else
template <typename T>
inline constexpr int kMinPanelWidth = kLanes<T>;
#endif

/// Returns how many pixels of `width` sums to stage at a time: a multiple of `multiple`.
template <typename T>
NOPAD_INLINE int64_t count_staged_pixels(int64_t width, int64_t multiple) {
  constexpr int64_t kStagedElements = 6144 / sizeof(T);
  return math::max<int64_t>(kStagedElements / (width * multiple), 1) * multiple;
}

template <typename T>
class Epilogue {
 public:
  Epilogue(const Convolve<T>& args, ScratchAllocator& scratch)
      : args_(&args),
        zeros_(scratch.allocate_zeros<T>(args.plan.shape.output_channels)),
        bias_(args.bias != nullptr ? args.bias : zeros_),
        dummy_output_(scratch.allocate<T>(args.plan.shape.output_channels)),
        has_residual_(args.residual.values != nullptr),
        has_relu_(args.activation == Activation::kRelu),
        is_staged_(args.activation > Activation::kRelu || args.residual_after_activation ||
                   args.use_nontemporal_stores ||
                   args.plan.shape.output_channels % kMinPanelWidth<T> != 0),
        prefetches_output_(!args.use_nontemporal_stores && args.output.ring_rows == 0),
        prefetches_residual_(has_residual_ && args.residual.ring_rows == 0) {}

  /// Sets `pixels[i]` to output pixel (tile.y + dy, tile.x + i * pixel_spacing.x) for i < `count`.
  NOPAD_INLINE void locate_pixels(const OutputTileIterator& tile, int64_t dy, int64_t count,
                                  OutputPixel<T>* pixels) const {
    const ConvImage& image = *tile.image;
    const int64_t spacing = tile.pixel_spacing().x;
    const StridedRows<T> row =
        args_->output.get_row(image.output_offset, tile.y + dy, image.output_stride.y);
    const StridedRows<T> output{row[tile.x * image.output_stride.x],
                                spacing * image.output_stride.x * row.stride};
    StridedRows<const T> residual{zeros_, 0};
    if (has_residual_) {
      const int64_t y =
          compute_nearest_index(tile.y + dy, image.residual_size.y, image.output_size.y);
      residual = args_->residual.get_row(image.residual_offset, y, image.residual_size.x);
    }
    const auto fill = [&, first_x = tile.x](const auto& get_residual_x) {
      for (int64_t i = 0; i < count; ++i)
        pixels[i] = {output[i], residual[get_residual_x(first_x + i * spacing)]};
    };
    if (image.residual_size.x == image.output_size.x) return fill([](int64_t x) { return x; });
    fill([residual_width = image.residual_size.x, output_width = image.output_size.x](int64_t x) {
      return compute_nearest_index(x, residual_width, output_width);
    });
  }

  /// Returns a scratch pixel, the store destination for positions outside the image.
  OutputPixel<T> get_dummy_pixel() const { return {dummy_output_, zeros_}; }

  /// Returns whether kernels must call `write_staged` instead of `write`.
  bool is_staged() const { return is_staged_; }

  /// Calls `visit(member)` for the output and the residual, unless they are cached or uncacheable.
  template <typename Visit>
  NOPAD_INLINE void for_each_prefetched(const Visit& visit) const {
    if (prefetches_output_) visit(&OutputPixel<T>::output);
    if (prefetches_residual_) visit(&OutputPixel<T>::residual);
  }

  /// Fences the nontemporal stores. Each task must call this before it returns.
  void flush() const {
#ifdef __AVX2__
    if (args_->use_nontemporal_stores) _mm_sfence();
#endif
  }

  /// Applies the epilogue to registers. `accs[row]` holds the channels of `pixels[row]`, starting
  /// at `channel`.
  template <int rows, int vectors>
  NOPAD_INLINE void write(Vec<T> (&accs)[rows][vectors], const OutputPixel<T>* pixels,
                          int64_t channel) const {
    using V = Vec<T>;
    const auto for_each = [&](const auto& visit) {
      unrolled_for<rows>([&](int row) {
        const OutputPixel<T> pixel = pixels[row];
        unrolled_for<vectors>(
            [&](int i) { visit(accs[row][i], pixel, channel + int64_t{i} * kLanes<T>); });
      });
    };
    for_each([bias = bias_](V& acc, auto /*pixel*/, int64_t i) { acc += load<V>(bias + i); });
    if (has_residual_)
      for_each([](V& acc, OutputPixel<T> pixel, int64_t i) { acc += load<V>(pixel.residual + i); });
    if (has_relu_) for_each([](V& acc, auto... /*position*/) { acc = clamp_min(acc, V{}); });
    for_each([](V acc, OutputPixel<T> pixel, int64_t i) { store(pixel.output + i, acc); });
  }

  /// Applies the epilogue to `sums`, [count, width], whose column 0 is output channel `channel`.
  /// The rows of `sums` must be padded to a multiple of kLanes.
  void write_staged(const OutputPixel<T>* pixels, int64_t count, int64_t channel, int64_t width,
                    StridedRows<const T> sums) const {
    dispatch_activation<T>(args_->activation, [&](const auto& activate) {
      write_activated(activate, pixels, count, channel, width, sums);
    });
  }

 private:
  /// Processes groups of kActivationVectors vectors: of one pixel while enough channels are left,
  /// and then of several pixels.
  template <typename Activate>
  [[gnu::noinline, gnu::flatten]] void write_activated(Activate activate,
                                                       const OutputPixel<T>* pixels, int64_t count,
                                                       int64_t channel, int64_t width,
                                                       StridedRows<const T> sums) const {
    using V = Vec<T>;
    constexpr int kCount = kActivationVectors;
    const bool has_late_residual = has_residual_ && args_->residual_after_activation;
    const bool has_early_residual = has_residual_ && !has_late_residual;
    const bool is_nontemporal = args_->use_nontemporal_stores;
    // The group is `rows` pixels from `top` on. The last pixel is repeated to fill it.
    const auto write_group = [&, bias = bias_]<int rows>(int64_t top, int64_t column, auto vector) {
      V values[kCount];
      OutputPixel<T> targets[rows];
      const T* sources[rows];
      unrolled_for<rows>([&](int i) {
        const int64_t row = i == 0 ? top : math::min(top + i, count - 1);
        targets[i] = pixels[row];
        sources[i] = sums[row] + column;
      });
      const auto for_each = [&](const auto& visit) {
        unrolled_for<kCount>([&](int i) {
          visit(values[i], i / (kCount / rows), int64_t{i % (kCount / rows)} * kLanes<T>);
        });
      };
      const auto add_residual = [&](V& value, int row, int64_t offset) {
        value += vector.load(targets[row].residual + offset);
      };
      for_each([&](V& value, int row, int64_t offset) {
        value = load<V>(sources[row] + offset) + vector.load(bias + offset);
      });
      if (has_early_residual) for_each(add_residual);
      activate(values);
      if (has_late_residual) for_each(add_residual);
      if (is_nontemporal) {
        return for_each([&](V value, int row, int64_t offset) {
          store_nontemporal(targets[row].output + vector.first + offset, value);
        });
      }
      for_each([&](V value, int row, int64_t offset) {
        vector.store(targets[row].output + offset, value);
      });
    };
    constexpr int64_t kGroupWidth = int64_t{kCount} * kLanes<T>;
    int64_t column = width / kGroupWidth * kGroupWidth;
    for (int64_t row = 0; row < count && column > 0; ++row) {
      for (int64_t first = 0; first < column; first += kGroupWidth)
        write_group.template operator()<1>(row, first, FullVector<T>{channel + first});
    }
    if (width - column >= kGroupWidth / 2) {
      for (int64_t top = 0; top < count; top += 2)
        write_group.template operator()<2>(top, column, FullVector<T>{channel + column});
      column += kGroupWidth / 2;
    }
    for_each_masked_vector<T>(width - column, [&](auto vector) {
      const int64_t first = column + vector.first;
      vector.first = channel + first;
      for (int64_t top = 0; top < count; top += kCount)
        write_group.template operator()<kCount>(top, first, vector);
    });
  }

  const Convolve<T>* args_;
  const T *zeros_, *bias_;
  T* dummy_output_;
  bool has_residual_, has_relu_, is_staged_, prefetches_output_, prefetches_residual_;
};

/// The GEMM sink (see PartialSums) for the last K block. If the epilogue is staged, the sink leaves
/// the totals in `partial_sums`, and the caller must pass them on with `finish`.
template <typename T>
struct EpilogueSink {
  PartialSums<T> partial_sums;
  Epilogue<T> epilogue;
  const OutputPixel<T>* pixels;
  int64_t first_channel, end_channel;

  NOPAD_INLINE void advance(int64_t rows = kMr) {
    partial_sums.advance(rows);
    pixels += rows;
  }

  NOPAD_INLINE void prefetch(int64_t first_column, int64_t width) const {
    epilogue.for_each_prefetched([&](auto OutputPixel<T>::* pointer) {
      unrolled_for<kMr>([&](int row) {
        for (int64_t i = 0; i < width; i += kCacheLineElements<T>) {
          __builtin_prefetch(pixels[row].*pointer + first_channel + first_column + i);
        }
      });
    });
  }

  template <int vectors>
  NOPAD_INLINE void write(Accumulators<T, vectors>& accs, int64_t first_column) const {
    partial_sums.add_to(accs, first_column);
    if (epilogue.is_staged()) return partial_sums.overwrite(accs, first_column);
    epilogue.write(accs, pixels, first_channel + first_column);
  }

  /// Completes the first `pixel_count` pixels, after the GEMM has written all of their columns.
  void finish(int64_t pixel_count) const {
    if (!epilogue.is_staged()) return;
    epilogue.write_staged(pixels, pixel_count, first_channel, end_channel - first_channel,
                          {partial_sums.values, partial_sums.stride});
  }
};

}  // namespace
}  // namespace nopad
