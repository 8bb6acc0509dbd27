// A keypoint is the argmax of its heatmap after a bicubic resize to the size of its box. The
// resized heatmap is never materialized. A cell is a block of output pixels that interpolate the
// same 4x4 input pixels. Cells whose upper bound is below the best score so far are skipped.
#include <cmath>

#include <nopad/ops/roi/keypoint/kernels.h>
#include <nopad/ops/runtime/interpolation.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T>
struct BicubicAxis {
  int64_t input_size, output_size;
  T box_start, box_length;

  NOPAD_INLINE BicubicAxis(int64_t input_size, T low, T high)
      : input_size(input_size), box_start(low), box_length(high - low > 1 ? high - low : 1) {
    constexpr T kMaxOutputSize = 1 << 13;  // a larger box is searched at this lower resolution
    output_size = static_cast<int64_t>(std::ceil(math::min(box_length, kMaxOutputSize)));
  }

  NOPAD_INLINE T get_position(int64_t pixel) const {
    return compute_source_position<T>(pixel, input_size, output_size);
  }
  NOPAD_INLINE int64_t get_cell(int64_t pixel) const {
    return static_cast<int64_t>(std::floor(get_position(pixel)));
  }
  NOPAD_INLINE int64_t get_tap_index(int64_t cell, int tap) const {
    return math::clamp<int64_t>(cell - 1 + tap, 0, input_size - 1);
  }

  /// Returns the first output pixel after `pixel` that is in another cell.
  NOPAD_INLINE int64_t find_cell_end(int64_t pixel) const {
    const int64_t cell = get_cell(pixel);
    do {
      ++pixel;
    } while (pixel < output_size && get_position(pixel) < cell + 1);
    return pixel;
  }

  /// Evaluates Keys' cubic kernel with a = -0.75, as ATen does.
  NOPAD_INLINE void compute_weights(int64_t pixel, T (&weights)[4]) const {
    constexpr T kA = -0.75;
    const auto inner = [](T t) { return ((kA + 2) * t - (kA + 3)) * t * t + 1; };
    const auto outer = [](T t) { return ((kA * t - 5 * kA) * t + 8 * kA) * t - 4 * kA; };
    const T fraction = get_position(pixel) - get_cell(pixel);
    weights[0] = outer(fraction + 1);
    weights[1] = inner(fraction);
    weights[2] = inner(1 - fraction);
    weights[3] = outer(2 - fraction);
  }

  NOPAD_INLINE T to_image_coordinate(int64_t pixel) const {
    return (pixel + T{0.5}) * (box_length / output_size) + box_start;
  }
};

template <typename T>
struct PeakSearch {
  const T* heatmap;
  BicubicAxis<T> axis_y, axis_x;
  Dim2 best_pixel{0, 0};
  T best_score = -INFINITY;

  /// Evaluates the output pixels in [begin, end), which must be in one cell.
  NOPAD_INLINE void search_cell(Dim2 begin, Dim2 end) {
    // The magnitudes of a pixel's negative weights sum to at most 0.4454.
    constexpr T kMaxOvershoot = 0.45;
    const Dim2 cell{axis_y.get_cell(begin.y), axis_x.get_cell(begin.x)};
    T taps[4][4];
    T min_tap = INFINITY, max_tap = -INFINITY;
    for (int i = 0; i < 4; ++i) {
      const T* row = heatmap + axis_y.get_tap_index(cell.y, i) * axis_x.input_size;
      for (int j = 0; j < 4; ++j) {
        taps[i][j] = row[axis_x.get_tap_index(cell.x, j)];
        min_tap = math::min(min_tap, taps[i][j]);
        max_tap = math::max(max_tap, taps[i][j]);
      }
    }
    if (max_tap + kMaxOvershoot * (max_tap - min_tap) < best_score) return;
    for (int64_t x = begin.x; x < end.x; ++x) {
      T weights[4], column[4];
      axis_x.compute_weights(x, weights);
      for (int i = 0; i < 4; ++i) column[i] = dot(taps[i], weights);
      for (int64_t y = begin.y; y < end.y; ++y) {
        axis_y.compute_weights(y, weights);
        update_best({y, x}, dot(column, weights));
      }
    }
  }

  NOPAD_INLINE void find_peak() {
    // Starting at the heatmap's argmax gives a high initial score, so more cells are skipped.
    const int64_t height = axis_y.input_size, width = axis_x.input_size;
    int64_t argmax = 0;
    for (int64_t i = 1; i < height * width; ++i) {
      if (heatmap[i] > heatmap[argmax]) argmax = i;
    }
    const Dim2 start{(2 * (argmax / width) + 1) * axis_y.output_size / (2 * height),
                     (2 * (argmax % width) + 1) * axis_x.output_size / (2 * width)};
    search_cell(start, {start.y + 1, start.x + 1});
    for (int64_t y = 0; y < axis_y.output_size;) {
      const int64_t end_y = axis_y.find_cell_end(y);
      for (int64_t x = 0; x < axis_x.output_size;) {
        const int64_t end_x = axis_x.find_cell_end(x);
        search_cell({y, x}, {end_y, end_x});
        x = end_x;
      }
      y = end_y;
    }
  }

 private:
  NOPAD_INLINE static T dot(const T (&a)[4], const T (&b)[4]) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
  }

  NOPAD_INLINE void update_best(Dim2 pixel, T score) {
    const bool is_earlier =
        pixel.y < best_pixel.y || (pixel.y == best_pixel.y && pixel.x < best_pixel.x);
    if (score > best_score || (score == best_score && is_earlier)) {
      best_pixel = pixel;
      best_score = score;
    }
  }
};

template <typename T>
NOPAD_INLINE void decode_keypoint(const DecodeKeypoints<T>& args, int64_t index) {
  const Box<T> box = args.boxes[index / args.heatmaps_per_box];
  PeakSearch<T> search{args.heatmaps + index * args.size.y * args.size.x,
                       {args.size.y, box.y1, box.y2},
                       {args.size.x, box.x1, box.x2}};
  search.find_peak();
  T* output = args.output + 3 * index;
  output[0] = search.axis_x.to_image_coordinate(search.best_pixel.x);
  output[1] = search.axis_y.to_image_coordinate(search.best_pixel.y);
  output[2] = search.best_score;
}

template <typename T>
void run(const DecodeKeypoints<T>& args, Workspace& workspace) {
  for_each_index(
      workspace, args.heatmap_count,
      [=] NOPAD_DEVICE(int64_t index) { decode_keypoint(args, index); }, /*grain_size=*/1);
}

}  // namespace

NOPAD_KERNEL(DecodeKeypoints<float>)
NOPAD_KERNEL(DecodeKeypoints<double>)

}  // namespace nopad
