// The GEMM microkernel for 16-bit and 8-bit operands in vector registers. A `Format` supplies the
// quantization and the instructions. Arm's float16 and bfloat16 formats use this kernel too.
#pragma once

#include <nopad/ops/layers/conv/low_precision/lhs_slice.h>
#include <nopad/ops/layers/conv/low_precision/packing.h>
#include <nopad/ops/layers/conv/low_precision/prefetch.h>

namespace nopad {
namespace {

/// Rounds to nearest, with ties to even.
NOPAD_INLINE auto round_to_int32(Vec<float> values) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_epi32(0xFFFF, values);
#elif defined(__aarch64__)
  return vcvtnq_s32_f32(values);
#else
  return _mm256_cvtps_epi32(values);
#endif
}

/// Each format adds `compute_column_scales` for the weights, `compute_row_params` (which also
/// copies the LHS rows to `staging`), `quantize_rows`, and `accumulate_step` for one K step.
struct DefaultFormat {
  static constexpr int kRows = kMr;
  static constexpr int64_t kPanelWidth = nopad::kPanelWidth<float>;
  static constexpr int64_t kMaxBlockElements = kVectorBytes == 64 ? 1 << 17 : 1 << 16;
  static constexpr int64_t kMaxSliceLength = kKc;  // values in a K slice
  static constexpr int kMinVectors = 1;  // panel widths are multiples of this many vectors
  static constexpr int64_t kWordsPerStep = 1;
  static constexpr bool kInterleavesRows = false;  // whether LHS row pairs alternate every 2 words

  NOPAD_INLINE static Vec<uint32_t> round_weights(Vec<float> scaled) {
    return cast_bits<Vec<uint32_t>>(round_to_int32(scaled));
  }

  template <int row, int vector, int vectors>
  NOPAD_INLINE static Vec<float> extract_sums(const Accumulators<Word32, vectors>& accs) {
    return __builtin_convertvector(accs[row][vector], Vec<float>);
  }
};

/// Runs one K step: broadcasts one word of each LHS row and calls `Format::dot_add(acc, lhs, rhs)`.
/// `dot_add` takes `acc` by value, because GCC would spill a referenced asm operand on every call.
template <typename Format, int vectors>
NOPAD_INLINE void accumulate_broadcast(Accumulators<Word32, vectors>& accs,
                                       StridedRows<const Word32> lhs, const Word32* panel) {
  using V = Vec<Word32>;
  V rhs[vectors];
  unrolled_for<vectors>([&](int64_t i) { rhs[i] = load<V>(panel + i * kLanes<Word32>); });
  for_each_accumulator<Word32>(accs, [&](int row, int64_t column, V& acc) {
    acc = Format::dot_add(acc, broadcast<V>(*lhs[row]), rhs[column / kLanes<Word32>]);
  });
}

/// Packs a row tile. `quantize(row, k)` returns one vector of quantized values, starting at `k`.
template <typename Format, typename Quantize>
NOPAD_INLINE void pack_rows(int64_t length, StridedRows<Word32> packed, const Quantize& quantize) {
  constexpr int64_t kWords = kLanes<Word32>;
  for (int64_t k = 0, word = 0; k < length; k += kWords * Format::kValuesPerWord, word += kWords) {
    if constexpr (!Format::kInterleavesRows) {
      unrolled_for<kMr>([&](int row) { store(packed[row] + word, quantize(row, k)); });
    } else {
      unrolled_for<kMr / 2>([&](int pair) {
        const auto even_row = quantize(2 * pair, k), odd_row = quantize(2 * pair + 1, k);
        Word32* destination = packed[int64_t{2} * pair] + 2 * word;
        store(destination, __builtin_shufflevector(even_row, odd_row, 0, 1, 4, 5));
        store(destination + kWords, __builtin_shufflevector(even_row, odd_row, 2, 3, 6, 7));
      });
    }
  }
}

/// The number of rows whose scales are computed in one SIMD vector, one row per lane.
inline constexpr int kRowsPerVector = kLanes<float> < kMr ? kMr / 2 : kMr;

struct alignas(kCacheLineBytes) RowQuantParams {
  static constexpr int kCapacity = kLanes<float> < 8 ? 8 : kLanes<float>;

  float inverse_scales[kCapacity],
      zero_points[kCapacity];                  // q = round(x / scale + zero_point)
  float scales[kCapacity], shifts[kCapacity];  // x = q * scale + shift
};

/// A quantized row tile. `shifts` is read only if the format has a zero point.
struct QuantizedLhs {
  StridedRows<const Word32> rows;
  const float *scales, *shifts = nullptr;
};

template <typename Format, int index = 0, int vectors>
NOPAD_INLINE void convert_accumulators(const Accumulators<Word32, vectors>& accs,
                                       Accumulators<float, vectors>& sums) {
  sums[index / vectors][index % vectors] =
      Format::template extract_sums<index / vectors, index % vectors>(accs);
  if constexpr (index + 1 < kMr * vectors) convert_accumulators<Format, index + 1>(accs, sums);
}

/// Dequantizes the accumulators of the panel at `column`, and writes them to `sink`.
template <typename Format, int vectors, typename Sink>
NOPAD_INLINE void write_dequantized(Accumulators<Word32, vectors>& accs, const QuantizedLhs& lhs,
                                    const QuantizedBlock& block, int64_t column, const Sink& sink) {
  using V = Vec<float>;
  Accumulators<float, vectors> results;
  convert_accumulators<Format>(accs, results);
  for_each_accumulator<float>(results, [&](int row, int64_t i, V& result) {
    const V sum = result, scale = load<V>(block.scales() + column + i);
    if constexpr (Format::kHasZeroPoint) {
      result = scale * multiply_add(sum, broadcast<V>(lhs.scales[row]),
                                    load<V>(block.column_sums() + column + i) * lhs.shifts[row]);
    } else {
      result = sum * scale * lhs.scales[row];
    }
  });
  sink.write(results, column);
}

/// The K loop's unroll factor, in words. Each iteration issues one batch of prefetches.
inline constexpr int64_t kUnrollWords = 8;

/// Runs the K loop of one panel.
template <typename Format, int vectors>
NOPAD_INLINE void accumulate_panel(Accumulators<Word32, vectors>& accs,
                                   StridedRows<const Word32> lhs, const Word32* panel,
                                   int64_t k_size, Prefetcher& prefetcher) {
  constexpr int64_t kStep = Format::kWordsPerStep;
  unrolled_for<kMr * vectors>([&](int i) { accs[i / vectors][i % vectors] = Vec<Word32>{}; });
  const Word32 *lhs_words = lhs[0], *rhs_words = panel;
  const auto accumulate_step = [&] {
    Format::accumulate_step(accs, {lhs_words, lhs.stride}, rhs_words);
    rhs_words += kStep * vectors * kLanes<Word32>;
    lhs_words += Format::kInterleavesRows ? 2 * kStep : kStep;
  };
  int64_t remaining = k_size;
  for (; remaining >= kUnrollWords; remaining -= kUnrollWords) {
    prefetcher.issue_batch();
#pragma GCC unroll 8
    for (int64_t k = 0; k < kUnrollWords; k += kStep) accumulate_step();
  }
  for (; remaining > 0; remaining -= kStep) accumulate_step();
}

/// Multiplies one row tile by the panels in [first_column, end_column).
template <typename Format, int vectors, typename Sink>
[[gnu::noinline, gnu::flatten]] void multiply_low_precision_panels(
    const QuantizedLhs& lhs, const QuantizedBlock& block, int64_t first_column, int64_t end_column,
    const Sink& sink, Prefetcher& prefetcher) {
  Prefetcher local_prefetcher = prefetcher;  // a copy can stay in registers
  for (int64_t column = first_column; column < end_column;
       column += int64_t{vectors} * kLanes<Word32>) {
    Accumulators<Word32, vectors> accs;
    accumulate_panel<Format>(accs, lhs.rows, block.values + column * block.k_size, block.k_size,
                             local_prefetcher);
    write_dequantized<Format>(accs, lhs, block, column, sink);
  }
  prefetcher = local_prefetcher;
}

/// Multiplies one row tile by `block`, with narrower panels for the remainder columns.
template <typename Format, int vectors = kPanelVectors, typename Sink>
NOPAD_INLINE void multiply_quantized(const QuantizedLhs& lhs, const QuantizedBlock& block,
                                     const Sink& sink, Prefetcher& prefetcher, int64_t column = 0) {
  constexpr int64_t kWidth = int64_t{vectors} * kLanes<Word32>;
  if (vectors == kPanelVectors) {
    prefetcher.set_batch_count(ceil_div(block.width, kWidth) * (block.k_size / kUnrollWords));
  }
  const int64_t end = block.width - (block.width - column) % kWidth;
  if (end > column)
    multiply_low_precision_panels<Format, vectors>(lhs, block, column, end, sink, prefetcher);
  if constexpr (vectors > Format::kMinVectors)
    multiply_quantized<Format, vectors - Format::kMinVectors>(lhs, block, sink, prefetcher, end);
}

/// One thread's GEMM for direct convolution. `quantize` converts a K slice of `row_tiles` row tiles
/// into an internal buffer, `get_lhs` returns one of them, and `multiply` multiplies that by an RHS
/// block.
template <typename OperandFormat>
class SimdGemm {
 public:
  using Format = OperandFormat;
  /// Whether `locate_lhs` can read quantized activations, which exist only in int8.
  static constexpr bool kReadsInPlace = Format::kHasZeroPoint && !Format::kInterleavesRows;
  /// Whether `multiply` also runs a staged epilogue, so that the caller must not call `finish`.
  static constexpr bool kFinishesSink = false;
  static constexpr int64_t kAlignment = 64, kMaxTiles = kKc / kAlignment;

  explicit SimdGemm(const float* channel_scales) : channel_scales_(channel_scales) {}

  /// Returns how many row tiles of `length` values to quantize at a time. Quantizing a short row is
  /// latency bound, so several row tiles are processed together.
  static int64_t count_buffered_row_tiles(int64_t length) {
    return kKc / round_up(length, kAlignment);
  }

  [[gnu::noinline, gnu::flatten]] void quantize(const LhsSlice& slice, int64_t row_tiles) {
    compute_params(slice, row_tiles);
    for (int64_t i = 0; i < row_tiles; ++i) convert(i, slice.length);
  }

  /// The first step of `quantize`, which copies the rows and computes their scales.
  void compute_params(LhsSlice slice, int64_t row_tiles) {
    staging_stride_ = round_up(slice.length, kAlignment) + kPadding;
    word_stride_ = (staging_stride_ - kPadding) / Format::kValuesPerWord + kPadding;
    for (int64_t i = 0; i < row_tiles; ++i, slice.rows += kMr)
      Format::compute_row_params(slice, channel_scales_, get_staging(i), params_[i]);
  }

  /// The second step of `quantize`, for one row tile.
  void convert(int64_t row_tile, int64_t length, StridedRows<Word32> destination) {
    Format::quantize_rows(get_staging(row_tile), length, params_[row_tile], destination);
  }
  void convert(int64_t row_tile, int64_t length) {
    convert(row_tile, length, {lhs_ + row_tile * kMr * word_stride_, word_stride_});
  }

  QuantizedLhs get_lhs(int64_t row_tile) const {
    return {{lhs_ + row_tile * kMr * word_stride_, word_stride_},
            params_[row_tile].scales,
            params_[row_tile].shifts};
  }

  /// Returns the row tile whose row i has its words at `records[i] + words_offset`, and its scale
  /// and shift at `records[i] + params_offset`. Rows that are not evenly spaced are copied.
  NOPAD_INLINE QuantizedLhs locate_lhs(const float* const* records, int64_t words_offset,
                                       int64_t word_count, int64_t params_offset) {
    const auto get_address = [&](int row) { return reinterpret_cast<intptr_t>(records[row]); };
    const intptr_t byte_stride = get_address(1) - get_address(0);
    bool is_evenly_spaced = true;
    unrolled_for<kMr>([&](int row) {
      params_[0].scales[row] = records[row][params_offset];
      params_[0].shifts[row] = records[row][params_offset + 1];
      is_evenly_spaced &= get_address(row) == get_address(0) + row * byte_stride;
    });
    StridedRows<const Word32> rows{reinterpret_cast<const Word32*>(records[0] + words_offset),
                                   byte_stride / int64_t{sizeof(Word32)}};
    if (!is_evenly_spaced) [[unlikely]] {
      rows = {lhs_, word_count};
      for (int row = 0; row < kMr; ++row)
        memcpy(lhs_ + row * word_count, records[row] + words_offset, word_count * sizeof(Word32));
    }
    return {rows, params_[0].scales, params_[0].shifts};
  }

  template <typename Sink>
  void multiply(const QuantizedLhs& lhs, const QuantizedBlock& block, const Sink& sink,
                Prefetcher& prefetcher) const {
    multiply_quantized<Format>(lhs, block, sink, prefetcher);
  }

 private:
  static constexpr int64_t kPadding = 16;

  StridedRows<float> get_staging(int64_t row_tile) {
    return {staging_ + row_tile * kMr * staging_stride_, staging_stride_};
  }

  alignas(kCacheLineBytes) float staging_[kMr * (kKc + kMaxTiles * kPadding)];
  alignas(kCacheLineBytes) Word32 lhs_[kMr * (kKc / Format::kValuesPerWord + kMaxTiles * kPadding)];
  RowQuantParams params_[kMaxTiles];
  int64_t staging_stride_ = 0, word_stride_ = 0;
  const float* channel_scales_;
};

}  // namespace
}  // namespace nopad
