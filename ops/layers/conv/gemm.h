// The GEMM of the CPU convolutions: M is output tiles, N (`width`) is output channels, and K is the
// input window. The LHS is read in place, in row tiles of kMr rows. The RHS is a packed block that
// stays in L2. The microkernel multiplies one row tile by one panel (kPanelWidth columns).
#pragma once

#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

inline constexpr int kMr = 6;
inline constexpr int kPanelVectors = kVectorRegisters == 32 ? 4 : 2;

template <typename T>
inline constexpr int64_t kPanelWidth = int64_t{kPanelVectors} * kLanes<T>;

/// Rounds `count` elements up to an odd number of cache lines, which avoids cache set conflicts.
template <typename T>
NOPAD_INLINE int64_t pad_stride(int64_t count) {
  return (ceil_div(count, kCacheLineElements<T>) | 1) * kCacheLineElements<T>;
}

/// A packed [k_size, width] matrix: consecutive row-major panels. `width` is a multiple of kLanes.
template <typename T>
struct RhsBlock {
  T* values;
  int64_t k_size, width;

  NOPAD_INLINE T* end() const { return values + k_size * width; }
  NOPAD_INLINE T* at(int64_t row, int64_t column) const {
    constexpr int64_t kWidth = kPanelWidth<std::remove_const_t<T>>;
    const int64_t panel = column / kWidth * kWidth;
    return values + panel * k_size + row * math::min(kWidth, width - panel) + (column - panel);
  }
};

/// `count` row tiles of the LHS. Its K dimension is `span_count` equal spans, such as kernel rows.
/// Element k of span s of row r is `rows[s * span_stride + r][k_offset + k * k_stride]`.
template <typename T>
struct LhsTiles {
  const T* const* rows;  // followed by the pointers of one more row tile, for prefetching
  int64_t count, k_offset, k_stride = 1;
  int64_t span_count = 1, span_stride = 0;
  bool prefetches = true;          // false if the LHS and the next RHS block are known to be cached
  int64_t first = 0, end = count;  // the row tiles to multiply
};

template <typename T, int vectors>
using Accumulators = Vec<T>[kMr][vectors];

template <typename T, int vectors, typename Visit>
NOPAD_INLINE void for_each_accumulator(Accumulators<T, vectors>& accs, const Visit& visit) {
#pragma GCC unroll 6
  for (int row = 0; row < kMr; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < vectors; ++i) visit(row, int64_t{i} * kLanes<T>, accs[row][i]);
  }
}

/// Runs four K steps with NEON's by-element multiplies, so each `lhs` row is loaded only once.
/// Calls `Instruction::multiply_add_lane<lane, vector>` for each step and accumulator.
template <typename Instruction, int index = 0, int vectors, typename T>
NOPAD_INLINE void accumulate_four_lanes(Accumulators<T, vectors>& accs, const Vec<T> (&lhs)[kMr],
                                        const T* panel) {
  constexpr int kRow = index % kMr, kRhsIndex = index / kMr;
  Vec<T>& acc = accs[kRow][kRhsIndex % vectors];
  acc = Instruction::template multiply_add_lane<kRhsIndex / vectors, kRhsIndex % vectors>(
      acc, lhs[kRow], load<Vec<T>>(panel + int64_t{kRhsIndex} * kLanes<T>));
  if constexpr (index + 1 < 4 * kMr * vectors)
    accumulate_four_lanes<Instruction, index + 1>(accs, lhs, panel);
}

#ifdef __aarch64__
struct FmlaByElement {
  template <int lane, int /*vector*/>
  NOPAD_INLINE static Vec<float> multiply_add_lane(Vec<float> acc, Vec<float> lhs, Vec<float> rhs) {
    asm("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(acc) : "w"(rhs), "w"(lhs), "i"(lane));
    return acc;
  }
};
#endif

/// A GEMM sink (destination of the accumulators) that stores them in a scratch matrix. Every sink
/// has `prefetch` and `write` for one panel, and `advance`, which moves to the next row tile.
template <typename T>
struct PartialSums {
  T* values;
  int64_t stride;
  bool accumulate;  // whether `values` already holds the sums of earlier K blocks

  NOPAD_INLINE void advance(int64_t rows = kMr) { values += rows * stride; }

  NOPAD_INLINE void prefetch(int64_t first_column, int64_t width) const {
    if (!accumulate) return;
    for (int row = 0; row < kMr; ++row) {
      for (int64_t i = 0; i < width; i += kCacheLineElements<T>) {
        __builtin_prefetch(values + row * stride + first_column + i, 1);
      }
    }
  }

  template <int vectors>
  NOPAD_INLINE void add_to(Accumulators<T, vectors>& accs, int64_t first_column) const {
    if (!accumulate) return;
    for_each_accumulator<T>(accs, [&](int row, int64_t column, Vec<T>& acc) {
      acc += load<Vec<T>>(values + row * stride + first_column + column);
    });
  }

  template <int vectors>
  NOPAD_INLINE void write(Accumulators<T, vectors>& accs, int64_t first_column) const {
    add_to(accs, first_column);
    overwrite(accs, first_column);
  }

  template <int vectors>
  NOPAD_INLINE void overwrite(Accumulators<T, vectors>& accs, int64_t first_column) const {
    for_each_accumulator<T>(
        accs, [sums = values + first_column, stride = stride](int row, int64_t column, Vec<T> acc) {
          store(sums + row * stride + column, acc);
        });
  }
};

/// How many rows of the next row tile each panel prefetches; all kMr are done within 64 columns.
/// Prefetching all at once would evict the current rows if their stride is a multiple of 4 KiB.
inline constexpr int kPrefetchRows = kPanelWidth<float> == 64 ? kMr : 2;

/// The microkernel: accumulates `length` K steps. If it `prefetches`, it fetches `next_rows`, and
/// about (length * kWidth) >> `prefetch_shift` elements at `next_rhs`.
template <int vectors, bool is_row_major, bool prefetches, int row_count, typename T>
NOPAD_INLINE void multiply_span(const T* const (&rows)[kMr], int64_t k_offset, int64_t k_stride,
                                int64_t length, const T* panel,
                                const T* const (&next_rows)[kPrefetchRows], const T* next_rhs,
                                int prefetch_shift, Accumulators<T, vectors>& accs) {
  using V = Vec<T>;
  constexpr int64_t kWidth = int64_t{vectors} * kLanes<T>;
  const auto accumulate_step = [&] {
    V rhs[vectors];
    unrolled_for<vectors>([&](int i) { rhs[i] = load<V>(panel + int64_t{i} * kLanes<T>); });
    for_each_accumulator<T>(accs, [&](int row, int64_t column, V& acc) {
      if (row < row_count)
        acc = scalar_multiply_add(rows[row][k_offset], rhs[column / kLanes<T>], acc);
    });
    panel += kWidth;
    k_offset += is_row_major ? 1 : k_stride;
  };
  for (; length >= kCacheLineElements<T>; length -= kCacheLineElements<T>) {
    if constexpr (prefetches) {
      unrolled_for<kPrefetchRows>(
          [&](int row) { __builtin_prefetch(next_rows[row] + k_offset, 0, 2); });
      const T* prefetch_end = next_rhs + (kWidth * kCacheLineElements<T> >> prefetch_shift);
#pragma GCC unroll 1
      do {
        prefetch_range(next_rhs, kWidth * kCacheLineElements<T> / 8);
        next_rhs += kWidth * kCacheLineElements<T> / 8;
      } while (next_rhs < prefetch_end);
    }
#ifdef __aarch64__
    if constexpr (is_row_major && std::is_same_v<T, float>) {
#pragma GCC unroll 1
      for (const int64_t k_end = k_offset + kCacheLineElements<T>; k_offset < k_end;
           k_offset += 4, panel += 4 * kWidth) {
        V lhs[kMr];
        unrolled_for<kMr>([&](int row) { lhs[row] = load<V>(rows[row] + k_offset); });
        accumulate_four_lanes<FmlaByElement>(accs, lhs, panel);
      }
      continue;
    }
#endif
#pragma GCC unroll 4
    for (int64_t k = 0; k < kCacheLineElements<T>; ++k) accumulate_step();
  }
  for (; length > 0; --length) accumulate_step();
}

/// Multiplies the row tiles by the columns [first_column, end_column), `vectors` vectors at a
/// time. The first 1 << prefetch_shift row tiles together prefetch the next RHS block.
template <int vectors, bool is_row_major, bool prefetches, int row_count, typename T, typename Sink>
[[gnu::noinline, gnu::flatten]] void multiply_panels(const LhsTiles<T> lhs,
                                                     const RhsBlock<const T> block,
                                                     int64_t first_column, int64_t end_column,
                                                     Sink sink) {
  constexpr int64_t kWidth = int64_t{vectors} * kLanes<T>;
  const int64_t span_length = lhs.span_count == 1 ? block.k_size : block.k_size / lhs.span_count;
  const int prefetch_shift = lhs.count < 4 ? 1 : lhs.count < 8 ? 2 : 3;
  for (int64_t row_tile = lhs.first; row_tile < lhs.end; ++row_tile, sink.advance()) {
    const T* next_rhs = block.end() + math::min<int64_t>(row_tile, (1 << prefetch_shift) - 1) *
                                          (block.k_size * block.width >> prefetch_shift);
    for (int64_t column = first_column; column < end_column; column += kWidth) {
      const auto prefetch_row =
          static_cast<int64_t>(static_cast<uint64_t>(column) / kPanelWidth<T> * kPrefetchRows);
      sink.prefetch(column, kWidth);
      Accumulators<T, vectors> accs = {};
      const T* const* table = lhs.rows + (is_row_major ? row_tile * kMr : 0);
      int64_t offset = column * block.k_size;
      for (int64_t remaining_spans = lhs.span_count; remaining_spans > 0; --remaining_spans) {
        const T *rows[kMr], *next_rows[kPrefetchRows];
        unrolled_for<kMr>([&](int row) {
          rows[row] = is_row_major ? table[row] : *table + row_tile * kMr + row;
        });
        // A column-major LHS is prefetched two cache lines ahead along M, at one k per panel.
        unrolled_for<kPrefetchRows>([&](int row) {
          next_rows[row] =
              is_row_major ? table[(prefetch_row < kMr ? kMr + prefetch_row : 0) + row]
                           : rows[0] + (prefetch_row % kCacheLineElements<T> + row) * lhs.k_stride +
                                 2 * kCacheLineElements<T>;
        });
        multiply_span<vectors, is_row_major, prefetches, row_count>(
            rows, lhs.k_offset, lhs.k_stride, span_length, block.values + offset, next_rows,
            next_rhs + (offset >> prefetch_shift), prefetch_shift, accs);
        table += lhs.span_stride;
        offset += span_length * kWidth;
      }
      sink.write(accs, column);
    }
  }
}

/// Multiplies `lhs` by `block`, with narrower panels for the remainder columns. Unless
/// `is_row_major`, the LHS is column major and `lhs.rows` holds only the pointer to its first row.
/// Only the first `row_count` rows of each row tile are needed.
template <bool is_row_major, int row_count = kMr, int vectors = kPanelVectors, typename T,
          typename Sink>
NOPAD_INLINE void multiply_block(const LhsTiles<T>& lhs, const RhsBlock<const T>& block,
                                 const Sink& sink, int64_t column = 0) {
  const int64_t end = block.width - (block.width - column) % (int64_t{vectors} * kLanes<T>);
  // Only direct convolution skips the prefetches, so other callers need just one instantiation.
  constexpr bool kAlwaysPrefetches = !is_row_major || row_count < kMr;
  if (end > column && (lhs.prefetches || kAlwaysPrefetches)) {
    multiply_panels<vectors, is_row_major, true, row_count>(lhs, block, column, end, sink);
  } else if (end > column) {
    multiply_panels<vectors, is_row_major, kAlwaysPrefetches, row_count>(lhs, block, column, end,
                                                                         sink);
  }
  if constexpr (vectors > 1)
    multiply_block<is_row_major, row_count, vectors - 1>(lhs, block, sink, end);
}

}  // namespace
}  // namespace nopad
