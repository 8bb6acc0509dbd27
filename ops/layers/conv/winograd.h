// The Winograd transforms. Each maps kInputs values to kOutputs values along one axis, and
// `transform_2d` nests two of them. V is T or a vector of T.
#pragma once

#include <nopad/ops/layers/conv/kernels.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

template <typename T, typename V>
NOPAD_INLINE V add_scaled(V sum, T factor, V term) {
  return multiply_add(broadcast<V>(factor), term, sum);
}

/// F(4, 3) with the interpolation points 0, a, -a, b, -b and infinity. The textbook a = 1 and b = 2
/// would make the rounding error several times larger.
template <typename T, typename V, int stride = 1>
struct Winograd {
  static constexpr int kPoints = 6;
  static constexpr T kA = 0.625, kB = 1.5;
  static constexpr T kA2 = kA * kA, kB2 = kB * kB;
  // The Lagrange weights: 1 / prod(p - q) for point p, over all other finite points q.
  static constexpr T kScale0 = 1 / (kA2 * kB2);
  static constexpr T kScaleA = 1 / (2 * kA2 * (kA2 - kB2));
  static constexpr T kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

  /// Evaluates even + x * odd at x = `point` and x = -`point`, into `values[0]` and `values[1]`.
  NOPAD_INLINE static void evaluate_pair(V even, T point, V odd, V* values) {
    values[0] = add_scaled(even, point, odd);
    values[1] = add_scaled(even, -point, odd);
  }

  template <int /*phase*/>
  struct Input {
    static constexpr int kInputs = kPoints, kOutputs = kPoints;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      out[0] = add_scaled(add_scaled(in[4], -(kA2 + kB2), in[2]), kA2 * kB2, in[0]);
      evaluate_pair(add_scaled(in[4], -kB2, in[2]), kA, add_scaled(in[3], -kB2, in[1]), out + 1);
      evaluate_pair(add_scaled(in[4], -kA2, in[2]), kB, add_scaled(in[3], -kA2, in[1]), out + 3);
      out[5] = add_scaled(add_scaled(in[5], -(kA2 + kB2), in[3]), kA2 * kB2, in[1]);
    }
  };

  template <int /*phase*/>
  struct Weight {
    static constexpr int kInputs = 3, kOutputs = kPoints;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      out[0] = in[0] * kScale0;
      evaluate_pair(add_scaled(in[0], kA2, in[2]) * kScaleA, kA, in[1] * kScaleA, out + 1);
      evaluate_pair(add_scaled(in[0], kB2, in[2]) * kScaleB, kB, in[1] * kScaleB, out + 3);
      out[5] = in[2];
    }
  };

  struct Output {
    static constexpr int kInputs = kPoints, kOutputs = kWinogradTileSize;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      const V even_a = in[1] + in[2], odd_a = in[1] - in[2];
      const V even_b = in[3] + in[4], odd_b = in[3] - in[4];
      out[0] = in[0] + even_a + even_b;
      out[1] = add_scaled(odd_a * kA, kB, odd_b);
      out[2] = add_scaled(even_a * kA2, kB2, even_b);
      out[3] = add_scaled(add_scaled(in[5], kA * kA2, odd_a), kB * kB2, odd_b);
    }
  };

  /// The transpose of Output.
  struct GradOutput {
    static constexpr int kInputs = kWinogradTileSize, kOutputs = kPoints;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      out[0] = in[0];
      evaluate_pair(add_scaled(in[0], kA2, in[2]), kA, add_scaled(in[1], kA2, in[3]), out + 1);
      evaluate_pair(add_scaled(in[0], kB2, in[2]), kB, add_scaled(in[1], kB2, in[3]), out + 3);
      out[5] = in[3];
    }
  };

  /// The transpose of Weight.
  struct GradWeight {
    static constexpr int kInputs = kPoints, kOutputs = 3;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      const V even_a = (in[1] + in[2]) * kScaleA, even_b = (in[3] + in[4]) * kScaleB;
      out[0] = add_scaled(even_a + even_b, kScale0, in[0]);
      out[1] = add_scaled((in[1] - in[2]) * (kA * kScaleA), kB * kScaleB, in[3] - in[4]);
      out[2] = add_scaled(add_scaled(in[5], kA2, even_a), kB2, even_b);
    }
  };
};

/// F(4, 2) for stride 2, with the points 0, a, -a, b and infinity. Phase 0 has the even input
/// pixels and two kernel taps. Phase 1 has the odd pixels and one tap, so it skips infinity.
template <typename T, typename V>
struct Winograd<T, V, 2> {
  static constexpr T kA = 0.75, kB = 2, kA2 = kA * kA, kB2 = kB * kB;

  template <int phase>
  struct Input {
    static constexpr int kInputs = 5 - phase, kOutputs = kInputs;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      V differences[kInputs - 1];
      unrolled_for<kInputs - 1>([&](int i) { differences[i] = add_scaled(in[i + 1], -kB, in[i]); });
      out[0] = add_scaled(differences[2], -kA2, differences[0]);
      out[1] = add_scaled(differences[2], kA, differences[1]);
      out[2] = add_scaled(differences[2], -kA, differences[1]);
      out[3] = add_scaled(in[3], -kA2, in[1]);
      if constexpr (phase == 0) out[4] = add_scaled(differences[3], -kA2, differences[1]);
    }
  };

  template <int phase>
  struct Weight {
    static constexpr int kInputs = 2 - phase, kOutputs = 5 - phase;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      V second_tap{};
      if constexpr (phase == 0) out[4] = second_tap = in[1];
      out[0] = in[0] * (1 / (kA2 * kB));
      out[1] = add_scaled(in[0], kA, second_tap) * (1 / (2 * kA2 * (kA - kB)));
      out[2] = add_scaled(in[0], -kA, second_tap) * (1 / (2 * kA2 * (-kA - kB)));
      out[3] = add_scaled(in[0], kB, second_tap) * (1 / (kB * (kB2 - kA2)));
    }
  };

  struct Output {
    static constexpr int kInputs = 5, kOutputs = kWinogradTileSize;
    NOPAD_INLINE static void apply(const V* in, V* out) {
      const V even = in[1] + in[2], odd = in[1] - in[2];
      out[0] = in[0] + even + in[3];
      out[1] = add_scaled(odd * kA, kB, in[3]);
      out[2] = add_scaled(even * kA2, kB2, in[3]);
      out[3] = add_scaled(add_scaled(in[4], kA * kA2, odd), kB * kB2, in[3]);
    }
  };
};

/// Transforms the values `read(y, x)` along both axes, and calls `write(y, x, value)` row by row.
template <typename TransformY, typename TransformX = TransformY, typename Read, typename Write>
NOPAD_INLINE void transform_2d(const Read& read, const Write& write) {
  using V = decltype(read(0, 0));
  V intermediate[TransformY::kOutputs][TransformX::kInputs];
#pragma GCC unroll 6
  for (int x = 0; x < TransformX::kInputs; ++x) {
    V in[TransformY::kInputs], out[TransformY::kOutputs];
#pragma GCC unroll 6
    for (int y = 0; y < TransformY::kInputs; ++y) in[y] = read(y, x);
    TransformY::apply(in, out);
#pragma GCC unroll 6
    for (int y = 0; y < TransformY::kOutputs; ++y) intermediate[y][x] = out[y];
  }
#pragma GCC unroll 6
  for (int y = 0; y < TransformY::kOutputs; ++y) {
    V out[TransformX::kOutputs];
    TransformX::apply(intermediate[y], out);
#pragma GCC unroll 6
    for (int x = 0; x < TransformX::kOutputs; ++x) write(y, x, out[x]);
  }
}

/// Transforms each phase (see WinogradDomain) of an input tile or a weight. Calls `write(point,
/// index, value)`, where `index` is in [0, phase_count(point)).
template <int stride, template <int> typename Transform, int phase = 0, typename Read,
          typename Write>
NOPAD_INLINE void transform_phases(const Read& read, const Write& write) {
  constexpr WinogradDomain kDomain{stride};
  constexpr int kPhaseY = phase / stride, kPhaseX = phase % stride;
  transform_2d<Transform<kPhaseY>, Transform<kPhaseX>>(
      [&](int y, int x) { return read(y * stride + kPhaseY, x * stride + kPhaseX); },
      [&](int y, int x, auto value) {
        write(y * kDomain.grid_size() + x, kPhaseY * kDomain.axis_phase_count(x) + kPhaseX, value);
      });
  if constexpr (phase + 1 < stride * stride)
    transform_phases<stride, Transform, phase + 1>(read, write);
}

/// Calls `body(stride)` with the stride of a Winograd layer as a compile-time constant.
template <typename Body>
NOPAD_INLINE void dispatch_stride(const ConvShape& shape, const Body& body) {
  if (shape.stride.y == 1) return body(std::integral_constant<int, 1>());
  body(std::integral_constant<int, 2>());
}

}  // namespace
}  // namespace nopad
