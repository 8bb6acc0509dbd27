// Vectorized activations. All propagate NaN. Each processes several vectors in lockstep, because a
// processor's scheduler is too small to overlap long dependency chains that are issued one by one.
#pragma once

#include <nopad/ops/layers/conv/kernels.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// The number of vectors that an activation should get at once, to hide its latency.
inline constexpr int kActivationVectors = 4;

/// Sets `values[i] = compute(i)` for each i. The empty statement keeps GCC from moving the
/// computation next to its use, which would undo the interleaving of the dependency chains.
template <int count, typename V, typename Compute>
NOPAD_INLINE void compute_stage(V (&values)[count], const Compute& compute) {
  unrolled_for<count>([&](int i) {
    V value = compute(i);
#ifdef __AVX2__
    asm volatile("" : "+v"(value));
#endif
    values[i] = value;
  });
}

/// Clamps to [`low`, `high`], where low < 0 < high, and maps NaN to one of the bounds. Unlike float
/// comparisons, these integer ones leave the multiply pipelines free.
NOPAD_INLINE Vec<float> clamp_bits(Vec<float> x, float low, float high) {
  const auto above_low =
      math::min(cast_bits<Vec<uint32_t>>(x), broadcast<Vec<uint32_t>>(cast_bits<uint32_t>(low)));
  return cast_bits<Vec<float>>(math::min(cast_bits<Vec<int32_t>>(above_low),
                                         broadcast<Vec<int32_t>>(cast_bits<int32_t>(high))));
}

/// Computes 1 / (1 + 2^n * 2^r), where n + r = -x * log2(e) and n is an integer. 2^r is
/// approximated as (r^2 + b r + c) / (r^2 - b r + c), with an error under 4.4e-7. The result for a
/// NaN is 0 or 1.
template <int count>
NOPAD_INLINE void compute_finite_sigmoid(const Vec<float> (&x)[count],
                                         Vec<float> (&result)[count]) {
  using V = Vec<float>;
  const V b = broadcast<V>(8.67785214F), c = broadcast<V>(25.0391453F);
  V clamped[count], rounded[count], fraction[count], even_terms[count], numerator[count],
      denominator[count];
  compute_stage(clamped, [&](int i) { return clamp_bits(x[i], -128 / kLog2OfE, 44); });
  compute_stage(rounded, [&](int i) { return Exp2Reduction::round(clamped[i], -kLog2OfE); });
  compute_stage(fraction, [&](int i) {
    return Exp2Reduction::get_fraction(clamped[i], -kLog2OfE, rounded[i]);
  });
  compute_stage(even_terms, [&](int i) { return multiply_add(fraction[i], fraction[i], c); });
  compute_stage(numerator, [&](int i) {
    denominator[i] = multiply_add(fraction[i], -b, even_terms[i]);
    return multiply_add(fraction[i], b, even_terms[i]);
  });
  compute_stage(result, [&](int i) {
    return multiply_add(numerator[i], Exp2Reduction::get_scale(rounded[i]), denominator[i]);
  });
  compute_stage(result, [&](int i) { return denominator[i] / result[i]; });
}

template <int count>
NOPAD_INLINE void apply_sigmoid(Vec<float> (&x)[count]) {
  Vec<float> sigmoids[count];
  compute_finite_sigmoid(x, sigmoids);
  // NOLINTNEXTLINE(misc-redundant-expression)
  unrolled_for<count>([&](int i) { x[i] = x[i] == x[i] ? sigmoids[i] : x[i]; });
}

template <int count>
NOPAD_INLINE void apply_silu(Vec<float> (&x)[count]) {
  Vec<float> sigmoids[count];
  compute_finite_sigmoid(x, sigmoids);
  unrolled_for<count>([&](int i) { x[i] *= sigmoids[i]; });
}

template <int count>
[[gnu::noinline]] void apply_silu(Vec<double> (&x)[count]) {
  for (Vec<double>& value : x) value /= 1 + vector_exp(-value);
}

/// Approximates erfc(|x| / sqrt(2)) as 1 / (1 + u)^16, where u is a fitted polynomial in |x|. The
/// error of the result is under 2e-7.
template <int count>
NOPAD_INLINE void apply_gelu(Vec<float> (&x)[count]) {
  using V = Vec<float>;
  constexpr float kCoefficients[] = {7.3049193e-7F,  -1.14815106e-6F, 7.09403381e-5F, 2.7084905e-6F,
                                     3.30509017e-3F, 2.11315939e-2F,  4.98683677e-2F};
  V abs_x[count], u[count];
  unrolled_for<count>([&](int i) {
    abs_x[i] = cast_bits<V>(cast_bits<Vec<uint32_t>>(x[i]) & 0x7FFFFFFFU);
    u[i] = broadcast<V>(kCoefficients[0]);
  });
  unrolled_for<6>([&](int degree) {
    const V coefficient = broadcast<V>(kCoefficients[degree + 1]);
    compute_stage(u, [&](int i) { return multiply_add(u[i], abs_x[i], coefficient); });
  });
  compute_stage(u, [&](int i) { return u[i] * abs_x[i]; });
  compute_stage(u, [&](int i) { return multiply_add(u[i], u[i] + 2, broadcast<V>(1.0F)); });
  unrolled_for<3>([&](int /*step*/) { compute_stage(u, [&](int i) { return u[i] * u[i]; }); });
  compute_stage(u, [&](int i) { return abs_x[i] / u[i]; });
  unrolled_for<count>(
      [&](int i) { x[i] = multiply_add(u[i], broadcast<V>(-0.5F), clamp_min(x[i], V{})); });
}

template <int count>
[[gnu::noinline]] void apply_gelu(Vec<double> (&x)[count]) {
  for (Vec<double>& value : x) {
    for (int lane = 0; lane < kLanes<double>; ++lane)
      value[lane] *= 0.5 * __builtin_erfc(-value[lane] * 0.70710678118654752);
  }
}

template <typename T>
NOPAD_INLINE Vec<T> relu6(Vec<T> x) {
  return clamp_max(clamp_min(x, Vec<T>{}), broadcast<Vec<T>>(T{6}));
}

/// Returns a function that replaces each vector `x` of an array with `function(x)`.
template <typename Function>
NOPAD_INLINE auto vectorize(Function function) {
  return [=]<int count, typename V>(V(&x)[count]) {
    unrolled_for<count>([&](int i) { x[i] = function(x[i]); });
  };
}

/// Calls `body(function)`, where `function` applies `activation` to an array of vectors in place.
template <typename T, typename Body>
NOPAD_INLINE void dispatch_activation(Activation activation, const Body& body) {
  using V = Vec<T>;
  switch (activation) {
    case Activation::kNone:
      return body([](auto& /*x*/) {});
    case Activation::kRelu:
      return body(vectorize([](V x) { return clamp_min(x, V{}); }));
    case Activation::kRelu6:
      return body(vectorize([](V x) { return relu6<T>(x); }));
    case Activation::kHardswish:
      return body(vectorize([](V x) { return x * relu6<T>(x + 3) * (T{1} / 6); }));
    case Activation::kSilu:
      return body([](auto& x) { apply_silu(x); });
    case Activation::kGelu:
      return body([](auto& x) { apply_gelu(x); });
  }
}

}  // namespace
}  // namespace nopad
