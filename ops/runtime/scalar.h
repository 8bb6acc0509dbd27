// Scalar helpers for both host and device code. In kernels, the template parameter T is an element
// type, and V is either T or a SIMD vector of T.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Note [One source, several instruction sets] in kernel.h explains why inlining is forced.
#ifdef __CUDACC__
#define NOPAD_INLINE __host__ __device__ __forceinline__
#else
#define NOPAD_INLINE [[gnu::always_inline]] inline
#endif

namespace nopad {

/// The type in which kernels compute on elements of type T, like ATen's `opmath_type`.
template <typename T>
using OpMath = std::conditional_t<std::is_same_v<std::remove_const_t<T>, double>, double, float>;

/// The unsigned integer type with the size of T.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

/// A size, stride or position in two dimensions.
struct Dim2 {
  int64_t y, x;
};

/// A row-major matrix view whose rows are `stride` elements apart, such as a slice of channels.
template <typename T>
struct StridedRows {
  T* values;
  int64_t stride;

  NOPAD_INLINE T* operator[](int64_t row) const { return values + row * stride; }
};

template <typename To, typename From>
NOPAD_INLINE To cast_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

namespace math {

// `min` and `max` accept scalars and SIMD vectors, and return `a` if either argument is NaN.
template <typename T>
NOPAD_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
NOPAD_INLINE T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
NOPAD_INLINE T clamp(T value, T low, T high) {
  return math::min(math::max(value, low), high);
}

}  // namespace math

/// Returns whether `value` replaces the running `maximum`. Ties keep the first, and NaN propagates.
template <typename V>
NOPAD_INLINE auto is_new_maximum(V value, V maximum) {
  return (!(value <= maximum)) & (maximum == maximum);  // NOLINT(misc-redundant-expression)
}

template <typename T>
NOPAD_INLINE bool is_finite(T value) {
  return value * 0 == 0;
}

NOPAD_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

NOPAD_INLINE int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

/// Binary search: returns the first index in [0, count) where `is_before` is false, or `count`.
template <typename Index, typename Predicate>
NOPAD_INLINE Index partition_point(Index count, Predicate is_before) {
  Index low = 0;
  while (low < count) {
    const Index middle = low + (count - low) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

/// Returns the index of the segment that contains `row`.
NOPAD_INLINE int64_t find_segment(const int64_t* offsets, int64_t segment_count, int64_t row) {
  return partition_point(segment_count, [=](int64_t i) { return offsets[i + 1] <= row; });
}

/// Returns a key whose ascending order is descending score order. NaN sorts first, and -0 equals 0.
template <typename T>
NOPAD_INLINE Bits<T> make_sort_key(T score) {
  constexpr Bits<T> kSign = Bits<T>{1} << (sizeof(T) * 8 - 1);
  if (score != score) return 0;  // NOLINT(misc-redundant-expression)
  const auto bits = cast_bits<Bits<T>>(score == 0 ? T{0} : score);
  return (bits & kSign) != 0 ? bits : ~bits ^ kSign;
}

}  // namespace nopad
