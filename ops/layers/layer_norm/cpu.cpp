#include <nopad/ops/layers/layer_norm/kernels.h>
#include <nopad/ops/runtime/kernel.h>
#include <nopad/ops/runtime/simd.h>

namespace nopad {
namespace {

/// Subtracts `pivot`, the row's first value, before summing, to avoid catastrophic cancellation.
NOPAD_INLINE void normalize_row(const LayerNormRows& args, const float* input, float* output) {
  using V = Vec<float>;
  const int64_t channels = args.channels;
  const float pivot = input[0];
  V sums{}, squares{};
  for_each_masked_vector<float>(
      channels, [&](auto access) { sums += access.masked(access.load(input) - pivot); });
  const float mean = horizontal_sum(sums) / channels;
  for_each_masked_vector<float>(channels, [&](auto access) {
    const V deviation = access.masked(access.load(input) - pivot - mean);
    squares = multiply_add(deviation, deviation, squares);
  });
  const float scale = 1 / __builtin_sqrtf(horizontal_sum(squares) / channels + args.eps);
  for_each_masked_vector<float>(channels, [&](auto access) {
    access.store(output, multiply_add((access.load(input) - pivot - mean) * scale,
                                      access.load(args.weight), access.load(args.bias)));
  });
}

void run(const LayerNormRows& args) {
  for (int64_t row = 0; row < args.row_count; ++row)
    normalize_row(args, args.input[row], args.output[row]);
}

}  // namespace

NOPAD_TASK_KERNEL(LayerNormRows)

}  // namespace nopad
