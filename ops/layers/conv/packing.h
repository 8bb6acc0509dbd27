// Weight packing. N is split into chunks of output channels, and K into slices of at most kKc. The
// RHS blocks are ordered by chunk, then SpanRange, then K slice. See kernels.h for spans.
#pragma once

#include <nopad/ops/layers/conv/gemm.h>
#include <nopad/ops/layers/conv/winograd.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// The maximum K size of an RHS block, chosen so that a row tile of the LHS fits in L1.
inline constexpr int64_t kKc = 512;

/// The number of output channels that the Winograd kernel accumulates at a time.
inline constexpr int64_t kWinogradChunkWidth = 64;

/// Consecutive spans that one GEMM reduces over. For Winograd they are the phases of one point. For
/// direct convolution they are all kernel rows if those fit in kKc, and otherwise one row.
struct SpanRange {
  int64_t first, count;
};

template <typename T>
class WeightPacking {
 public:
  explicit WeightPacking(const ConvShape& shape)
      : span_count(shape.span_count()),
        span_length(shape.span_length()),
        spans_per_block(span_count * span_length <= kKc ? span_count : 1),
        chunk_width(shape.uses_winograd()
                        ? kWinogradChunkWidth
                        : choose_chunk_width(math::min(spans_per_block * span_length, kKc))),
        chunk_count(ceil_div(shape.output_channels, chunk_width)),
        block_count(chunk_count * (span_count / spans_per_block) * ceil_div(span_length, kKc)),
        padded_width_(round_up(shape.output_channels, kLanes<T>)) {}

  /// Returns the block of `chunk` that starts at K index `k` within `spans`.
  template <typename U>
  NOPAD_INLINE RhsBlock<U> get_block(U* packed, int64_t chunk, SpanRange spans, int64_t k) const {
    const int64_t width = math::min(chunk_width, padded_width_ - chunk * chunk_width);
    return {packed + chunk * chunk_width * span_count * span_length +
                (spans.first * span_length + k) * width,
            math::min(kKc, spans.count * span_length - k), width};
  }

  int64_t span_count, span_length, spans_per_block, chunk_width, chunk_count, block_count;

 private:
  /// The current block and the prefetched one together fill half of a 512 KiB L2 cache.
  static int64_t choose_chunk_width(int64_t k_size) {
    return math::min<int64_t>(kKc / k_size, 8) * 64;
  }

  int64_t padded_width_;
};

NOPAD_INLINE SpanRange get_point_spans(WinogradDomain domain, int64_t point) {
  return {domain.phase_offset(point), domain.phase_count(point)};
}

/// Returns weight[output_channel : output_channel + kLanes, input_channel, tap], zero-padded.
template <typename T>
NOPAD_INLINE Vec<T> gather_weights(const PackWeight<T>& args, int64_t output_channel,
                                   int64_t input_channel, Dim2 tap) {
  const WeightView<T>& weight = args.weight;
  const T* source = weight.values + output_channel * weight.output_stride +
                    input_channel * weight.input_stride + tap.y * weight.tap_stride.y +
                    tap.x * weight.tap_stride.x;
  const int64_t count = args.shape.output_channels - output_channel;
  Vec<T> values{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) values[lane] = source[lane * weight.output_stride];
  }
  return values;
}

/// Applies the Winograd weight transform to one input channel and a vector of output channels, and
/// calls `write(point, phase, values)` with each result.
template <int stride, typename T, typename Write>
NOPAD_INLINE void transform_weights(const PackWeight<T>& args, int64_t output_channel,
                                    int64_t input_channel, const Write& write) {
  transform_phases<stride, Winograd<T, Vec<T>, stride>::template Weight>(
      [&](int y, int x) { return gather_weights(args, output_channel, input_channel, {y, x}); },
      write);
}

template <typename T>
void pack_gemm_weight(const PackWeight<T>& args) {
  constexpr int64_t kTaskKSize = 64;
  const WeightPacking<T> packing(args.shape);
  const int64_t k_tasks = ceil_div(packing.span_length, kTaskKSize);
  // Packs element `k` of every span for one vector of columns.
  const auto pack = [&](int64_t chunk, int64_t column, int64_t k) __attribute__((flatten)) {
    const int64_t output_channel = chunk * packing.chunk_width + column;
    const auto write = [&](SpanRange spans, int64_t span, Vec<T> values) {
      const int64_t row = span * packing.span_length + k, first_row = row & -kKc;
      store(packing.get_block(args.packed, chunk, spans, first_row).at(row - first_row, column),
            values);
    };
    if (args.shape.uses_winograd()) {
      return dispatch_stride(args.shape, [&](auto stride) {
        transform_weights<stride>(args, output_channel, k,
                                  [&](int64_t point, int64_t phase, Vec<T> values) {
                                    write(get_point_spans({stride}, point), phase, values);
                                  });
      });
    }
    const int64_t x = k / args.shape.input_channels, input_channel = k % args.shape.input_channels;
    for (int64_t first = 0; first < packing.span_count; first += packing.spans_per_block) {
      for (int64_t y = 0; y < packing.spans_per_block; ++y)
        write({first, packing.spans_per_block}, y,
              gather_weights(args, output_channel, input_channel, {first + y, x}));
    }
  };
  parallel_tasks(packing.chunk_count * k_tasks, [&](int64_t task, int /*thread*/) {
    const int64_t chunk = task / k_tasks, k_begin = task % k_tasks * kTaskKSize;
    const int64_t width = packing.get_block(args.packed, chunk, {0, 1}, 0).width;
    for (int64_t panel = 0; panel < width; panel += kPanelWidth<T>) {
      for (int64_t k = k_begin; k < math::min(k_begin + kTaskKSize, packing.span_length); ++k) {
        for (int64_t column = panel; column < math::min(panel + kPanelWidth<T>, width);
             column += kLanes<T>)
          pack(chunk, column, k);
      }
    }
  });
}

}  // namespace
}  // namespace nopad
