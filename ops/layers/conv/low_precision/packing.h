// Weight quantization and packing for the low-precision GEMMs. Blocks are ordered by chunk of
// output channels, then Winograd point, then K slice. In Winograd, a slice is one range of input
// channels, repeated for each stride-2 phase. With a quantized input, each kernel tap takes the
// role of a point, because each input pixel has its own scale. A block holds its panels, then one
// scale for each column, and for int8 the sum of each column, which corrects for the LHS zero
// point.
#pragma once

#include <nopad/ops/layers/conv/packing.h>

namespace nopad {
namespace {

/// A 32-bit word that packs two 16-bit or four 8-bit values that are consecutive along K.
using Word32 = int32_t;

struct QuantizedBlock {
  const Word32* values;
  int64_t k_size, width;  // `k_size` is in words, and `width` is a multiple of kLanes

  const float* scales() const { return reinterpret_cast<const float*>(values + k_size * width); }
  const float* column_sums() const { return scales() + width; }
  const Word32* end() const { return values + (k_size + 1) * width; }
};

/// The layout of the packed weight. DefaultFormat lists the members of `Format`.
template <typename Format>
class QuantizedPacking {
 public:
  explicit QuantizedPacking(const ConvShape& shape)
      : point_count(shape.uses_winograd()              ? shape.domain().point_count()
                    : shape.config.has_quantized_input ? shape.kernel.y * shape.kernel.x
                                                       : 1),
        phase_count(shape.uses_winograd() ? shape.span_count() : point_count),
        length(point_count > 1 ? shape.input_channels : shape.span_count() * shape.span_length()),
        slice_length(round_up(ceil_div(length, ceil_div(length, Format::kMaxSliceLength /
                                                                    shape.domain().phase_count(0))),
                              math::max<int64_t>(Format::kKAlignment, 32))),
        slice_count(ceil_div(length, slice_length)),
        chunk_width(shape.uses_winograd()
                        ? kWinogradChunkWidth
                        : math::min<int64_t>(Format::kMaxBlockElements / slice_length / 64, 8) *
                              64),
        chunk_count(ceil_div(shape.output_channels, chunk_width)),
        padded_width(round_up(shape.output_channels, int64_t{Format::kMinVectors} * kLanes<float>)),
        phase_rows_(count_words(length)),
        chunk_rows_(phase_count * phase_rows_ + point_count * slice_count * kMetadataRows) {}

  int64_t get_slice_length(int64_t slice) const {
    return math::min(slice_length, length - slice * slice_length);
  }

  static int64_t count_words(int64_t value_count) {
    return round_up(value_count, Format::kKAlignment) / Format::kValuesPerWord;
  }

  /// Returns a block of a direct convolution.
  NOPAD_INLINE QuantizedBlock get_block(const float* packed, int64_t chunk, int64_t slice,
                                        int64_t tap = 0) const {
    return get_block(packed, chunk, slice, tap, {tap, 1});
  }

  NOPAD_INLINE QuantizedBlock get_block(const float* packed, int64_t chunk, int64_t slice,
                                        int64_t point, SpanRange phases) const {
    const int64_t width = math::min(chunk_width, padded_width - chunk * chunk_width);
    const int64_t row = phases.first * phase_rows_ + point * slice_count * kMetadataRows +
                        slice * (count_words(phases.count * slice_length) + kMetadataRows);
    return {
        reinterpret_cast<const Word32*>(packed) + chunk * chunk_width * chunk_rows_ + row * width,
        count_words(phases.count * get_slice_length(slice)), width};
  }

  int64_t point_count, phase_count;  // `phase_count` is the total over all points
  int64_t length;                    // the K of one phase
  int64_t slice_length, slice_count, chunk_width, chunk_count, padded_width;

 private:
  static constexpr int64_t kMetadataRows = Format::kHasZeroPoint ? 2 : 1;

  int64_t phase_rows_, chunk_rows_;
};

/// bfloat16 has the range of float32, so every scale is 1.
struct Bfloat16Weights {
  static constexpr int kValuesPerWord = 2;
  static constexpr bool kHasZeroPoint = false;

  static Vec<float> compute_column_scales(const Vec<float>* /*weights*/, int64_t /*count*/) {
    return broadcast<Vec<float>>(1.0F);
  }

  /// Rounds to nearest, with ties to even.
  NOPAD_INLINE static Vec<uint32_t> round_weights(Vec<float> weights) {
    const auto bits = cast_bits<Vec<uint32_t>>(weights);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

/// Quantizes `weights`, [count, kLanes], into the columns [column, column + kLanes) of `block`.
template <typename Format>
void pack_columns(const Vec<float>* weights, int64_t count, QuantizedBlock block, int64_t column) {
  const int64_t panel = column / Format::kPanelWidth * Format::kPanelWidth;
  const int64_t panel_width = math::min(Format::kPanelWidth, block.width - panel);
  auto* words = const_cast<Word32*>(block.values) + panel * block.k_size + column - panel;
  const Vec<float> scale = Format::compute_column_scales(weights, count);
  store(const_cast<float*>(block.scales()) + column, scale);
  constexpr int kBits = 32 / Format::kValuesPerWord;
  Vec<uint32_t> sum{};
  for (int64_t k = 0; k < block.k_size * Format::kValuesPerWord; words += panel_width) {
    Vec<uint32_t> word{};
    for (int shift = 0; shift < 32; shift += kBits, ++k) {
      const auto value = k < count ? Format::round_weights(weights[k] / scale) : Vec<uint32_t>{};
      word |= (value & ((1U << kBits) - 1)) << shift;
      sum += value;
    }
    store(words, word);
  }
  if constexpr (Format::kHasZeroPoint) {
    store(const_cast<float*>(block.column_sums()) + column,
          __builtin_convertvector(cast_bits<Vec<int32_t>>(sum), Vec<float>));
  }
}

/// Reorders each K step of each panel into the Arm operand layout. Direct convolution only, and
/// not with a quantized input.
template <typename Format>
void permute_panels(const QuantizedPacking<Format>& packing, float* packed) {
  parallel_tasks(packing.chunk_count * packing.slice_count, [&](int64_t task, int /*thread*/) {
    const QuantizedBlock block =
        packing.get_block(packed, task / packing.slice_count, task % packing.slice_count);
    auto* words = const_cast<Word32*>(block.values);
    for (int64_t panel = 0; panel < block.width; panel += Format::kPanelWidth) {
      const int64_t width = math::min(Format::kPanelWidth, block.width - panel);
      for (int64_t k = 0; k < block.k_size; k += Format::kWordsPerStep)
        Format::permute_step(words + panel * block.k_size + k * width, width);
    }
  });
}

template <typename Format>
void pack_quantized_weight(const PackWeight<float>& args, Workspace& workspace) {
  using V = Vec<float>;
  const ConvShape& shape = args.shape;
  const QuantizedPacking<Format> packing(shape);
  const int64_t scratch_size = packing.phase_count * packing.slice_length;
  V* scratch = workspace.allocate<V>(scratch_size * get_thread_count());
  parallel_tasks(packing.padded_width / kLanes<float>, [&](int64_t task, int thread) {
    const int64_t column = task * kLanes<float>;
    V* weights = scratch + thread * scratch_size;
    for (int64_t slice = 0; slice < packing.slice_count; ++slice) {
      const int64_t count = packing.get_slice_length(slice);
      for (int64_t k = 0; k < count; ++k) {
        const int64_t tap = (slice * packing.slice_length + k) / shape.input_channels;
        const int64_t channel = (slice * packing.slice_length + k) % shape.input_channels;
        if (shape.uses_winograd()) {
          dispatch_stride(shape, [&](auto stride) {
            transform_weights<stride>(
                args, column, channel, [&](int64_t point, int64_t phase, V values) {
                  weights[(WinogradDomain{stride}.phase_offset(point) + phase) * count + k] =
                      values;
                });
          });
        } else {
          // Either `tap` or `point` is 0.
          for (int64_t point = 0; point < packing.point_count; ++point) {
            const Dim2 position{(tap + point) / shape.kernel.x, (tap + point) % shape.kernel.x};
            weights[point * count + k] = gather_weights(args, column, channel, position);
          }
        }
      }
      for (int64_t point = 0; point < packing.point_count; ++point) {
        const SpanRange phases =
            shape.uses_winograd() ? get_point_spans(shape.domain(), point) : SpanRange{point, 1};
        pack_columns<Format>(
            weights + phases.first * count, phases.count * count,
            packing.get_block(args.packed, column / packing.chunk_width, slice, point, phases),
            column % packing.chunk_width);
      }
    }
  });
  if constexpr (requires { Format::permute_step; }) permute_panels(packing, args.packed);
}

}  // namespace
}  // namespace nopad
