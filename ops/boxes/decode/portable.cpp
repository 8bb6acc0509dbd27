#include <cmath>

#include <nopad/ops/boxes/decode/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T>
struct Interval {
  T low, high;
};

/// NaN propagates through the clamp, so that the later minimum-size filter drops the box.
template <typename T>
NOPAD_INLINE Interval<T> decode_axis(T low, T high, T shift, T log_ratio, T image_size) {
  const T length = high - low;
  const T center = shift * length + (low + T{0.5} * length);
  const T half_length = T{0.5} * (static_cast<T>(exp(double{log_ratio})) * length);
  return {math::clamp<T>(center - half_length, 0, image_size),
          math::clamp<T>(center + half_length, 0, image_size)};
}

template <typename T>
NOPAD_INLINE Box<T> decode_box(const DecodeBoxes<T>& args, int64_t index) {
  const int64_t row = index / args.boxes_per_reference;
  const int64_t* size = args.image_sizes + 2 * find_segment(args.offsets, args.image_count, row);
  const Box<T> reference = args.references[row];
  const T* delta = args.deltas + 4 * index;
  const auto x = decode_axis<T>(reference.x1, reference.x2, delta[0] / args.weights[0],
                                math::min(delta[2] / args.weights[2], args.max_log_ratio), size[1]);
  const auto y = decode_axis<T>(reference.y1, reference.y2, delta[1] / args.weights[1],
                                math::min(delta[3] / args.weights[3], args.max_log_ratio), size[0]);
  return {x.low, y.low, x.high, y.high};
}

template <typename T>
void run(const DecodeBoxes<T>& args, Workspace& workspace) {
  for_each_index(workspace, args.output_count,
                 [=] NOPAD_DEVICE(int64_t index) { args.output[index] = decode_box(args, index); });
}

}  // namespace

NOPAD_KERNEL(DecodeBoxes<float>)
NOPAD_KERNEL(DecodeBoxes<double>)

}  // namespace nopad
