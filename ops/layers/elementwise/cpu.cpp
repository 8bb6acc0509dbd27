#include <nopad/ops/layers/conv/activation.h>
#include <nopad/ops/layers/elementwise/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

using Floats = Vec<float>;
constexpr int kGroupSize = kActivationVectors;

/// Calls `apply(x, y)` on groups of vectors of the two operands, and stores `x`.
template <bool is_binary, typename Apply>
[[gnu::noinline, gnu::flatten]] void map_pixels(const Elementwise args, const Apply& apply) {
  // Vector i of a group is `i * pixel_step` pixels and `i * channel_step` channels further. The
  // last pixel is repeated to fill a group.
  const auto map_group = [&]<int pixel_step, int channel_step>(int64_t pixel, auto vector) {
    const auto locate = [&](auto rows, int i) {
      const int64_t row = pixel_step == 0 ? pixel : math::min(pixel + i, args.pixel_count - 1);
      return rows[row] + int64_t{i} * channel_step;
    };
    Floats x[kGroupSize], y[kGroupSize] = {};
    unrolled_for<kGroupSize>([&](int i) {
      x[i] = vector.load(locate(args.first, i));
      if constexpr (is_binary) y[i] = vector.load(locate(args.second, i));
    });
    apply(x, y);
    unrolled_for<kGroupSize>([&](int i) { vector.store(locate(args.output, i), x[i]); });
  };
  constexpr int64_t kGroupWidth = int64_t{kGroupSize} * kLanes<float>;
  const int64_t tail = args.channels / kGroupWidth * kGroupWidth;
  for (int64_t top = 0; top < args.pixel_count; top += kGroupSize) {
    for (int64_t pixel = top; pixel < math::min(top + kGroupSize, args.pixel_count); ++pixel) {
      for (int64_t channel = 0; channel < tail; channel += kGroupWidth)
        map_group.template operator()<0, kLanes<float>>(pixel, FullVector<float>{channel});
    }
    for_each_masked_vector<float>(args.channels - tail, [&](auto vector) {
      vector.first += tail;
      map_group.template operator()<1, 0>(top, vector);
    });
  }
}

void run(Elementwise args) {
  const bool is_binary = args.op.type <= ElementwiseOp::kDivide;
  // Contiguous pixels are one long pixel, which fills the vectors whatever the channel count is.
  // With one channel, a broadcast operand is expanded to one group of vectors for the same reason.
  const auto is_contiguous = [&](auto rows) { return rows.stride == args.channels; };
  constexpr int64_t kGroupWidth = int64_t{kGroupSize} * kLanes<float>;
  float expanded[kGroupWidth];
  if (is_contiguous(args.output) && is_contiguous(args.first)) {
    if (!is_binary || is_contiguous(args.second)) {
      args.channels *= std::exchange(args.pixel_count, 1);
    } else if (args.channels == 1 && args.second.stride == 0 && args.pixel_count >= kGroupWidth) {
      const int64_t group_count = args.pixel_count / kGroupWidth, end = group_count * kGroupWidth;
      run({args.op,
           args.pixel_count - end,
           1,
           {args.first[end], 1},
           args.second,
           {args.output[end], 1}});
      for (float& value : expanded) value = *args.second.values;
      args = {args.op,       group_count,
              kGroupWidth,   {args.first.values, kGroupWidth},
              {expanded, 0}, {args.output.values, kGroupWidth}};
    }
  }
  const auto map_binary = [&](auto function) {
    map_pixels<true>(args, [=](auto& x, const auto& y) {
      unrolled_for<kGroupSize>([&](int i) { x[i] = function(x[i], y[i]); });
    });
  };
  const auto map_unary = [&](auto function) {
    map_pixels<false>(args, [=](auto& x, const auto& /*y*/) { function(x); });
  };
  const auto alpha = broadcast<Floats>(args.op.alpha), beta = broadcast<Floats>(args.op.beta);
  switch (args.op.type) {
    case ElementwiseOp::kAdd:
      return map_binary([](Floats x, Floats y) { return x + y; });
    case ElementwiseOp::kSubtract:
      return map_binary([](Floats x, Floats y) { return x - y; });
    case ElementwiseOp::kMultiply:
      return map_binary([](Floats x, Floats y) { return x * y; });
    case ElementwiseOp::kDivide:
      return map_binary([](Floats x, Floats y) { return x / y; });
    case ElementwiseOp::kActivation:
      return dispatch_activation<float>(args.op.activation, map_unary);
    case ElementwiseOp::kClamp:
      return map_unary(vectorize([=](Floats x) { return clamp_max(clamp_min(x, alpha), beta); }));
    case ElementwiseOp::kLeakyRelu:
      return map_unary(vectorize([=](Floats x) { return x > 0 ? x : x * alpha; }));
    case ElementwiseOp::kSigmoid:
      return map_unary([](auto& x) { apply_sigmoid(x); });
    case ElementwiseOp::kHardsigmoid:
      return map_unary(vectorize([](Floats x) { return relu6<float>(x + 3) / 6; }));
  }
}

/// Adds groups of eight pixels pairwise in float32, which is exact if they are equal, and adds the
/// groups in float64.
void run(const SumPixels& args) {
  using Doubles = VectorType<double, kLanes<float>>::type;
  constexpr int kPixels = 8;
  for_each_masked_vector<float>(args.channels, [&](auto vector) {
    Doubles total{};
    int64_t pixel = 0;
    for (; pixel + kPixels <= args.pixel_count; pixel += kPixels) {
      const auto add_pair = [&](int i) {
        return vector.load(args.input[pixel + i]) + vector.load(args.input[pixel + i + 1]);
      };
      total +=
          __builtin_convertvector(add_pair(0) + add_pair(2) + (add_pair(4) + add_pair(6)), Doubles);
    }
    for (; pixel < args.pixel_count; ++pixel)
      total += __builtin_convertvector(vector.load(args.input[pixel]), Doubles);
    memcpy(args.sums + vector.first, &total,
           math::min<int64_t>(args.channels - vector.first, kLanes<float>) * sizeof(double));
  });
}

}  // namespace

NOPAD_TASK_KERNEL(Elementwise)
NOPAD_TASK_KERNEL(SumPixels)

}  // namespace nopad
