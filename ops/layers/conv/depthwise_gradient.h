// The weight gradient of a depthwise convolution. An output tile is one row of an output image.
#pragma once

#include <nopad/ops/layers/conv/output_tiles.h>

namespace nopad {
namespace {

/// The kernel indices (taps) [first, end) along `axis` that read no padding at output `position`.
struct TapRange {
  int64_t origin, first, end;  // `origin` is the input coordinate of tap 0

  TapRange(const ConvShape& shape, const ConvImage& image, int64_t Dim2::* axis, int64_t position)
      : origin(position * shape.stride.*axis - image.padding.*axis),
        first(0),
        end(shape.kernel.*axis) {
    while (first < end && origin + first * shape.dilation.*axis < 0) ++first;
    while (first < end && origin + (end - 1) * shape.dilation.*axis >= image.input_size.*axis)
      --end;
  }
};

/// Adds output row `tile`'s terms of the weight gradient to `sums`, [taps, channels].
template <typename T>
void accumulate_row_gradient(const WeightGradient<T>& args, const OutputTileIterator& tile,
                             StridedRows<double> sums) {
  using V = Vec<T>;
  constexpr int64_t kChunkPixels = 64;  // summed in T, then in double; see Note [Long sums]
  const ConvShape shape = args.plan.shape;
  const ConvImage& image = *tile.image;
  const TapRange taps_y(shape, image, &Dim2::y, tile.y);
  const int64_t input_stride = shape.stride.x * args.input.stride;
  const int64_t gradient_stride = args.grad_output.stride;
  for (int64_t start = 0; start < image.output_size.x; start += kChunkPixels) {
    for_each_masked_vector<T>(shape.output_channels, [&](auto vector) {
      for (int64_t x = 0; x < shape.kernel.x; ++x) {
        const int64_t shift = x * shape.dilation.x - image.padding.x;
        const int64_t first =
            math::max(start, ceil_div(math::max<int64_t>(-shift, 0), shape.stride.x));
        const int64_t end =
            math::min(math::min(start + kChunkPixels, image.output_size.x),
                      ceil_div(math::max<int64_t>(image.input_size.x - shift, 0), shape.stride.x));
        for (int64_t y = taps_y.first; y < taps_y.end && first < end; ++y) {
          const T* gradient = args.grad_output[tile.get_output_index(0, first)];
          const T* input = args.input[image.input_offset + first * shape.stride.x + shift +
                                      (taps_y.origin + y * shape.dilation.y) * image.input_size.x];
          V accs[4] = {};
          const auto accumulate = [&](V& acc) {
            acc = multiply_add(vector.load(gradient), vector.load(input), acc);
            gradient += gradient_stride;
            input += input_stride;
          };
          int64_t remaining = end - first;
          for (; remaining >= 4; remaining -= 4) {
            for (V& acc : accs) accumulate(acc);
          }
          for (; remaining > 0; --remaining) accumulate(accs[0]);
          const V total = accs[0] + accs[1] + (accs[2] + accs[3]);
          double* sum = sums[y * shape.kernel.x + x] + vector.first;
          for (int lane = 0; lane < kLanes<T>; ++lane) sum[lane] += total[lane];
        }
      }
    });
  }
}

template <typename T>
void compute_depthwise_weight_gradient(const WeightGradient<T>& args, Workspace& workspace) {
  const ConvShape& shape = args.plan.shape;
  const int64_t taps = shape.kernel.y * shape.kernel.x, rows = args.plan.tile_count;
  const int64_t stride = round_up(shape.output_channels, kLanes<T>);
  // `split_count` does not depend on the thread count, so the summation order is fixed.
  const int64_t split_count = math::min<int64_t>(ceil_div(rows, 8), 64);
  auto* sums = workspace.allocate<double>(split_count * taps * stride);
  parallel_tasks(split_count, [&](int64_t split, int /*thread*/) {
    double* partial_sums = sums + split * taps * stride;
    memset(partial_sums, 0, taps * stride * sizeof(double));
    for (int64_t row = split * rows / split_count; row < (split + 1) * rows / split_count; ++row) {
      accumulate_row_gradient(args, OutputTileIterator(args.plan, row), {partial_sums, stride});
    }
  });
  parallel_tasks(taps, [&](int64_t tap, int /*thread*/) {
    double* total = sums + tap * stride;
    for (int64_t split = 1; split < split_count; ++split) {
      for (int64_t c = 0; c < stride; ++c) total[c] += total[split * taps * stride + c];
    }
    for (int64_t c = 0; c < shape.output_channels; ++c) {
      args.grad_weight[tap * shape.output_channels + c] = static_cast<T>(total[c]);
    }
  });
}

}  // namespace
}  // namespace nopad
