// SIMD vectors of the including kernel's instruction set, built on GCC's vector extension. Unlike
// at::vec they need no static initializers or shared inline functions. Most helpers also accept a
// scalar type as V, for remainder loops.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <initializer_list>
#include <utility>

#include <nopad/ops/runtime/scalar.h>

namespace nopad {
namespace {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif

template <typename T, int lanes>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * lanes)));  // NOLINT(modernize-use-using)
};

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T>
using Vec = typename VectorType<T, kLanes<T>>::type;

}  // namespace

// With a constant operand, GCC would compile the generic `min` and `max` to a compare and a blend.
#ifdef __AVX2__
template <>
NOPAD_INLINE Vec<float> math::min(Vec<float> a, Vec<float> b) {
#ifdef __AVX512F__
  return _mm512_maskz_min_ps(0xFFFF, b, a);
#else
  return _mm256_min_ps(b, a);
#endif
}

template <>
NOPAD_INLINE Vec<float> math::max(Vec<float> a, Vec<float> b) {
#ifdef __AVX512F__
  return _mm512_maskz_max_ps(0xFFFF, b, a);
#else
  return _mm256_max_ps(b, a);
#endif
}
#endif

namespace {

inline constexpr int kCacheLineBytes = 64;

template <typename T>
inline constexpr int64_t kCacheLineElements = kCacheLineBytes / sizeof(T);

template <typename T>
NOPAD_INLINE void prefetch_range(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLineElements<T>) __builtin_prefetch(first + i, 0, 2);
}

template <typename V, typename T>
NOPAD_INLINE V broadcast(T value) {
  return value - V{};
}

/// `clamp_min` and `clamp_max` propagate NaN in `values`. `bound` must not be NaN.
template <typename V>
NOPAD_INLINE V clamp_min(V values, V bound) {
#ifdef __aarch64__
  if constexpr (std::is_same_v<V, Vec<float>>) return vmaxq_f32(values, bound);
#endif
  return math::max(values, bound);
}

template <typename V>
NOPAD_INLINE V clamp_max(V values, V bound) {
#ifdef __aarch64__
  if constexpr (std::is_same_v<V, Vec<float>>) return vminq_f32(values, bound);
#endif
  return math::min(values, bound);
}

/// Loads one V from elements of type T, converting 16-bit floats to float32.
template <typename V, typename T>
NOPAD_INLINE V load(const T* source) {
  V value;
  if constexpr (std::is_arithmetic_v<V>) {
    value = static_cast<V>(*source);
  } else if constexpr (sizeof(T) == sizeof(value[0])) {
    memcpy(&value, source, sizeof value);
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    value = _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_epi16(source));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    value = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#elif defined(__aarch64__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    value = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&source->x)));
#endif
  } else {
    float converted[kLanes<float>];
    for (int lane = 0; lane < kLanes<float>; ++lane) converted[lane] = source[lane];
    memcpy(&value, converted, sizeof value);
  }
  return value;
}

/// Stores one V as elements of type T, rounding to nearest.
template <typename V, typename T>
NOPAD_INLINE void store(T* target, V value) {
  if constexpr (std::is_arithmetic_v<V>) {
    *target = static_cast<T>(value);
  } else if constexpr (sizeof(T) == sizeof(value[0])) {
    memcpy(target, &value, sizeof value);
#if defined(__AVX512F__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    _mm256_storeu_epi16(target, _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    vst1_u16(&target->x, vreinterpret_u16_f16(vcvt_f16_f32(value)));
#endif
  } else {
    float lanes[kLanes<float>];
    memcpy(lanes, &value, sizeof value);
    for (int lane = 0; lane < kLanes<float>; ++lane) target[lane] = static_cast<T>(lanes[lane]);
  }
}

/// Returns a * b + c, fused if the instruction set has FMA. FMA is explicit because the build uses
/// -ffp-contract=off, so that ROI sample positions and IoUs round as in torchvision.
template <typename V>
NOPAD_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return vfmaq_f64(c, a, b);
#endif
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (std::is_same_v<V, float>) return __builtin_fmaf(a, b, c);
  if constexpr (std::is_same_v<V, double>) return __builtin_fma(a, b, c);
#endif
  return a * b + c;
}

/// Returns factor * values + acc. NEON can read `factor` from one lane of a register, but GCC would
/// first broadcast it, which occupies the multiply pipelines.
template <typename T>
NOPAD_INLINE Vec<T> scalar_multiply_add(T factor, Vec<T> values, Vec<T> acc) {
#ifdef __aarch64__
  if constexpr (std::is_same_v<T, float>) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(acc) : "w"(values), "w"(factor));
    return acc;
  }
#endif
  return multiply_add(broadcast<Vec<T>>(factor), values, acc);
}

/// Calls `body(i)` for each `i` in [0, count), fully unrolled so that arrays stay in registers.
template <int count, typename Body>
NOPAD_INLINE void unrolled_for(const Body& body) {
#pragma GCC unroll 32
  for (int i = 0; i < count; ++i) body(i);
}

/// Calls `visit(V{}, index)` over `count` elements. V is a vector type, or T for the remainder.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t index = 0;
  for (; index + kLanes<T> <= count; index += kLanes<T>) visit(Vec<T>{}, index);
  for (; index < count; ++index) visit(T{}, index);
}

/// Accesses one full vector of a row, starting at element `first`.
template <typename T>
struct FullVector {
  int64_t first;

  NOPAD_INLINE Vec<T> load(const T* row) const { return nopad::load<Vec<T>>(row + first); }
  NOPAD_INLINE void store(T* row, Vec<T> values) const { nopad::store(row + first, values); }
  NOPAD_INLINE Vec<T> masked(Vec<T> values) const { return values; }
};

/// Accesses the last `count` elements of a row. The other lanes load as 0 and are not stored.
template <typename T>
struct TailVector {
  int64_t first;

#if defined(__AVX512F__)
  TailVector(int64_t first, int64_t count) : first(first), mask((1 << count * sizeof(T) / 4) - 1) {}
  NOPAD_INLINE Vec<T> load(const T* row) const {
    return cast_bits<Vec<T>>(_mm512_maskz_loadu_ps(mask, row + first));
  }
  NOPAD_INLINE void store(T* row, Vec<T> values) const {
    _mm512_mask_storeu_ps(row + first, mask, cast_bits<__m512>(values));
  }
  __mmask16 mask;
#elif defined(__AVX2__)
  TailVector(int64_t first, int64_t count)
      : first(first),
        dword_count(count * sizeof(T) / 4),
        mask(_mm256_cmpgt_epi32(_mm256_set1_epi32(dword_count),
                                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))) {}
  NOPAD_INLINE Vec<T> load(const T* row) const {
    return cast_bits<Vec<T>>(_mm256_maskload_ps(reinterpret_cast<const float*>(row + first), mask));
  }
  NOPAD_INLINE void store(T* row, Vec<T> values) const {
    // On AMD processors, a masked store costs as much as a dozen ordinary stores.
    auto* target = reinterpret_cast<float*>(row + first);
    __m128 half = _mm256_castps256_ps128(cast_bits<__m256>(values));
    if ((dword_count & 4) != 0) {
      _mm_storeu_ps(target, half);
      half = _mm256_extractf128_ps(cast_bits<__m256>(values), 1);
    }
    if ((dword_count & 2) != 0) {
      memcpy(target + (dword_count & 4), &half, 2 * sizeof(float));
      half = _mm_movehl_ps(half, half);
    }
    if ((dword_count & 1) != 0) _mm_store_ss(target + dword_count - 1, half);
  }
  int dword_count;
  __m256i mask;
#else
  TailVector(int64_t first, int64_t count) : first(first), count(count) {}
  NOPAD_INLINE Vec<T> load(const T* row) const {
    Vec<T> values{};
    unrolled_for<kLanes<T>>([&](int lane) {
      if (lane < count) values[lane] = row[first + lane];
    });
    return values;
  }
  NOPAD_INLINE void store(T* row, Vec<T> values) const {
    unrolled_for<kLanes<T>>([&](int lane) {
      if (lane < count) row[first + lane] = values[lane];
    });
  }
  int64_t count;
#endif

  /// Returns `values` with the inactive lanes set to zero.
  NOPAD_INLINE Vec<T> masked(Vec<T> values) const {
    T lanes[kLanes<T>];
    nopad::store(lanes, values);
    TailVector at_row_start = *this;
    at_row_start.first = 0;
    return at_row_start.load(lanes);
  }
};

/// Calls `visit(access)` for each vector of a row of `count` elements. `access` is a FullVector, or
/// a TailVector for the remainder, so all elements run the same code and round identically.
template <typename T, typename Visit>
NOPAD_INLINE void for_each_masked_vector(int64_t count, const Visit& visit) {
  int64_t first = 0;
  for (; first + kLanes<T> <= count; first += kLanes<T>) visit(FullVector<T>{first});
  if (first < count) visit(TailVector<T>(first, count - first));
}

/// Sums the lanes in a fixed order, by repeatedly adding the upper half to the lower half.
template <typename V>
NOPAD_INLINE auto horizontal_sum(V lanes) {
  using T = std::remove_cvref_t<decltype(lanes[0])>;
  constexpr int kLaneCount = sizeof(V) / sizeof(T);
  if constexpr (kLaneCount == 2) {
    return T{lanes[0] + lanes[1]};
  } else {
    typename VectorType<T, kLaneCount / 2>::type halves[2];
    memcpy(halves, &lanes, sizeof lanes);
    return horizontal_sum(halves[0] + halves[1]);
  }
}

/// Returns a vector whose lane i reduces all lanes of `vectors[i]` with `combine`, in the same
/// order for each i. This takes a third of the instructions of separate horizontal reductions.
template <int count, int lanes = kLanes<float>, typename V, typename Combine>
NOPAD_INLINE V reduce_each_vector(const V* vectors, const Combine& combine) {
  if constexpr (lanes == 1) {
    static_assert(count == 1);
    return *vectors;
  } else {
    const auto combine_adjacent = [&]<int... i>(V a, V b, std::integer_sequence<int, i...>) {
      return combine(__builtin_shufflevector(a, b, 2 * i...),
                     __builtin_shufflevector(a, b, 2 * i + 1 ...));
    };
    V halves[(count + 1) / 2];
    unrolled_for<(count + 1) / 2>([&](int64_t i) {
      halves[i] =
          combine_adjacent(vectors[2 * i], vectors[math::min<int64_t>(2 * i + 1, count - 1)],
                           std::make_integer_sequence<int, kLanes<float>>());
    });
    return reduce_each_vector<(count + 1) / 2, lanes / 2>(halves, combine);
  }
}

/// Evaluates a polynomial by Horner's method. `coefficients` starts with the highest degree.
template <int count>
NOPAD_INLINE Vec<float> evaluate_polynomial(const float (&coefficients)[count], Vec<float> x) {
  using V = Vec<float>;
  V sum = broadcast<V>(coefficients[0]);
  unrolled_for<count - 1>(
      [&](int i) { sum = multiply_add(sum, x, broadcast<V>(coefficients[i + 1])); });
  return sum;
}

inline constexpr float kLog2OfE = 1.44269504F;

/// Range reduction: 2^(x * factor) = `scale` * 2^`fraction`, for x * factor in [-126, 128]. At 128,
/// `scale` is infinity.
struct Exp2Reduction {
  using V = Vec<float>;
  // Adding this constant rounds to an integer, and leaves the biased exponent in the low bits.
  static constexpr float kRoundingMagic = 0x1.8p23F + 127;

  NOPAD_INLINE Exp2Reduction(V x, float factor)
      : scale(get_scale(round(x, factor))), fraction(get_fraction(x, factor, round(x, factor))) {}

  // The constructor's steps, for callers that interleave those of several vectors.
  NOPAD_INLINE static V round(V x, float factor) {
    return multiply_add(x, broadcast<V>(factor), broadcast<V>(kRoundingMagic));
  }
  NOPAD_INLINE static V get_scale(V rounded) {
    return cast_bits<V>(cast_bits<Vec<uint32_t>>(rounded) << 23);
  }
  NOPAD_INLINE static V get_fraction(V x, float factor, V rounded) {
    return multiply_add(x, broadcast<V>(factor), kRoundingMagic - rounded);
  }

  Vec<float> scale, fraction;  // `fraction` is in [-0.5, 0.5].
};

/// Returns e^exponent for exponents that are negative or slightly above 0. The error is within 2
/// ulp near 0. Subnormal results are flushed to 0.
NOPAD_INLINE Vec<float> vector_exp(Vec<float> exponent) {
  constexpr float kCoefficients[] = {1.53707102e-4F,
                                     1.33998531e-3F,
                                     9.61837326e-3F,
                                     5.55032902e-2F,
                                     0.240226485F,
                                     0.693147206F,
                                     1.0F};
  const Exp2Reduction power(exponent, kLog2OfE);
  const Vec<float> result = evaluate_polynomial(kCoefficients, power.fraction) * power.scale;
  return exponent < -126 / kLog2OfE ? Vec<float>{} : result;
}

NOPAD_INLINE Vec<double> vector_exp(Vec<double> exponent) {
  for (int lane = 0; lane < kLanes<double>; ++lane) exponent[lane] = __builtin_exp(exponent[lane]);
  return exponent;
}

/// Returns whether any lane of the comparison result `mask` is set.
template <typename Mask>
NOPAD_INLINE bool any_lane(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(cast_bits<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_epi8(cast_bits<__m256i>(mask)) != 0;
#elif defined(__aarch64__)
  return vmaxvq_u32(cast_bits<uint32x4_t>(mask)) != 0;
#else
  const auto halves = cast_bits<VectorType<uint64_t, 2>::type>(mask);
  return (halves[0] | halves[1]) != 0;
#endif
}

}  // namespace
}  // namespace nopad
