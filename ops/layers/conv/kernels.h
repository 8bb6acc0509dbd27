// Arguments of the CPU convolution kernels. T is float or double.
//
// Note [Convolution as GEMM]
// Direct convolution is an indirect GEMM: each LHS row is the input window of one output pixel,
// read in place through a pointer for each kernel row. Winograd F(4x4, 3x3) transforms the 6x6
// input window of each 4x4 output tile to 36 points and runs one GEMM for each point, which takes a
// quarter of the multiplications. At stride 2, the even and odd rows and columns of the 9x9 window
// form four phases (a polyphase decomposition), each a stride-1 convolution with one or two taps
// along an axis. Each phase is transformed to at most 25 points, and the phases of a point are
// concatenated along K, which takes 81 multiplications instead of 144.
// An output tile is one GEMM row: a pixel (direct) or 4x4 pixels (Winograd). Tiles are numbered
// across all images, so the GEMM ignores image boundaries, and its accumulation order depends only
// on the layer.
#pragma once

#include <cstddef>

#include <nopad/ops/runtime/feature_view.h>
#include <nopad/ops/runtime/task_grid.h>

namespace nopad {

inline constexpr int kWinogradTileSize = 4;

/// The layout of a transformed Winograd input tile: a square grid of points, each of which holds
/// one value for every phase that contributes to it.
struct WinogradDomain {
  int64_t stride;

  NOPAD_INLINE constexpr int64_t input_size() const { return (kWinogradTileSize - 1) * stride + 3; }
  NOPAD_INLINE constexpr int64_t grid_size() const { return stride == 1 ? 6 : 5; }
  NOPAD_INLINE constexpr int64_t point_count() const { return grid_size() * grid_size(); }

  /// The odd phase does not contribute to the last point of an axis.
  NOPAD_INLINE constexpr int64_t axis_phase_count(int64_t index) const {
    return index + 1 < grid_size() ? stride : 1;
  }
  NOPAD_INLINE constexpr int64_t phase_count(int64_t point) const {
    return axis_phase_count(point / grid_size()) * axis_phase_count(point % grid_size());
  }
  /// The sum of `phase_count` over the points before `point`.
  NOPAD_INLINE constexpr int64_t phase_offset(int64_t point) const {
    const int64_t y = point / grid_size(), x = point % grid_size();
    return (y * input_size() + x * axis_phase_count(y)) * stride;
  }
};

enum class Algorithm : uint8_t { kDirect, kWinograd, kDepthwise };

/// The GEMM's operand type and instructions. kExact is the layer's dtype. The others need float32,
/// and all but kInt16 and kInt16Vnni need kDirect. The 16-bit types must precede kInt8.
enum class ComputeType : uint8_t {
  kExact,
  kInt16,
  kInt16Vnni,
  kBfloat16Amx,
  kFloat16,
  kBfloat16Mmla,
  kInt8,
  kInt8Vnni,
  kInt8Amx,
  kInt8Dot,
  kInt8Mmla
};

struct ConvKernelConfig {
  Algorithm algorithm = Algorithm::kDirect;
  ComputeType compute_type = ComputeType::kExact;
  bool has_quantized_input = false;  // see Note [Quantized activations]
};

enum class Activation : uint8_t { kNone, kRelu, kRelu6, kHardswish, kSilu, kGelu };

struct ConvShape {
  int64_t input_channels, output_channels;
  Dim2 kernel, stride;
  Dim2 padding;  // top and left, unless the plan's images have their own; may be negative
  Dim2 dilation;
  ConvKernelConfig config{};

  NOPAD_INLINE bool uses_winograd() const { return config.algorithm == Algorithm::kWinograd; }
  NOPAD_INLINE bool is_depthwise() const { return config.algorithm == Algorithm::kDepthwise; }

  /// Returns the number of tiles that cover `output_size` pixels along `axis`. The pixels of a
  /// Winograd tile are `dilation` apart, so `dilation` tiles interleave.
  NOPAD_INLINE int64_t count_tiles(int64_t Dim2::* axis, int64_t output_size) const {
    if (is_depthwise() && axis == &Dim2::x) return 1;  // a depthwise tile is an entire row
    if (!uses_winograd()) return output_size;
    const int64_t period = kWinogradTileSize * dilation.*axis;
    return output_size / period * dilation.*axis + math::min(output_size % period, dilation.*axis);
  }

  /// Returns the coordinate of the first output pixel of tile `index` along `axis`.
  NOPAD_INLINE int64_t get_tile_origin(int64_t Dim2::* axis, int64_t index) const {
    if (is_depthwise() && axis == &Dim2::x) return index * INT32_MAX;  // tile 1 is out of bounds
    if (!uses_winograd()) return index;
    if (dilation.*axis == 1) return index * kWinogradTileSize;
    return index / dilation.*axis * kWinogradTileSize * dilation.*axis + index % dilation.*axis;
  }

  /// The distance between adjacent output pixels of a Winograd tile; 1 for the other algorithms.
  NOPAD_INLINE Dim2 pixel_spacing() const { return uses_winograd() ? dilation : Dim2{1, 1}; }

  NOPAD_INLINE WinogradDomain domain() const { return {uses_winograd() ? stride.y : 1}; }

  /// The GEMM's K dimension consists of spans of contiguous values: one for each kernel row
  /// (direct), or for each phase of each point (Winograd).
  NOPAD_INLINE int64_t span_count() const {
    return uses_winograd() ? domain().input_size() * domain().input_size() : kernel.y;
  }
  NOPAD_INLINE int64_t span_length() const {
    return uses_winograd() ? input_channels : kernel.x * input_channels;
  }

  /// An upper bound on the element count of the packed weight, for any instruction set.
  NOPAD_INLINE int64_t packed_weight_size() const {
    if (is_depthwise()) return span_count() * span_length();
    const int64_t columns = ceil_div(output_channels, 16) * 16;
    if (config.compute_type == ComputeType::kExact) return span_count() * span_length() * columns;
    // `length / 64 + 18` rows are an upper bound for the K slices' padding and scales.
    const int64_t values_per_word = config.compute_type < ComputeType::kInt8 ? 2 : 4;
    const int64_t spans = config.has_quantized_input ? kernel.y * kernel.x : span_count();
    const int64_t length = config.has_quantized_input ? input_channels : span_length();
    return spans * (length / values_per_word + length / 64 + 18) * columns;
  }
};

/// The geometry of one image of the batch. Offsets and strides are in pixels.
struct ConvImage {
  int64_t first_tile;
  int64_t input_offset, output_offset, residual_offset;
  Dim2 input_size, output_size, residual_size;
  Dim2 output_stride;
  Dim2 padding;  // top and left; may be negative
};

struct ConvPlan {
  ConvShape shape;
  const ConvImage* images;
  int64_t image_count, tile_count;
};

/// A weight with arbitrary strides, including negative ones, so that a flip or slice needs no copy.
template <typename T>
struct WeightView {
  const T* values;
  int64_t output_stride, input_stride;
  Dim2 tap_stride;
};

template <typename T>
struct PackWeight {
  ConvShape shape;
  WeightView<T> weight;
  T* packed;
};

/// Computes `range` of the output. See Note [Task kernels].
template <typename T>
struct Convolve {
  ConvPlan plan;
  FeatureView<const T> input;
  const T* packed_weight;
  FeatureView<T> output;
  const T* bias = nullptr;
  FeatureView<const T> residual{};  // resized to the output by nearest-neighbor sampling
  Activation activation = Activation::kNone;
  bool residual_after_activation = false;
  const T* channel_scales = nullptr;    // one per GEMM K index; see Note [int16 GEMM]
  bool use_nontemporal_stores = false;  // requires each output pixel to fill entire cache lines
  TileRange range{};
  std::byte* scratch = nullptr;
  TaskHints* hints = nullptr;  // if not null, the kernel only fills this in
};

// Note [Quantized activations]
// The executor quantizes the input of a low-precision layer once, directly after its producer, and
// every consumer reads the result in place. A pixel is a record of 32-bit words: its values in the
// format of the compute type, and then a scale and a shift for each K slice. A record of zeros
// represents zeros, so padding needs no special case. Kernels address the words as floats.
struct QuantizePixels {
  ComputeType compute_type;
  int64_t pixel_count, channels;
  const float* channel_scales;  // see Note [int16 GEMM]
  StridedRows<const float> input;
  StridedRows<float> output;
  int64_t* record_words = nullptr;  // if not null, the kernel only sets this to a record's size
};

/// A tag that dispatches `Args` to low_precision/cpu.cpp, for compute types other than kExact.
template <typename Args>
struct LowPrecision : Args {};

template <typename T>
struct WeightGradient {
  ConvPlan plan;
  StridedRows<const T> input, grad_output;
  T* grad_weight;  // [kernel height, kernel width, input channels (1 if depthwise), outputs]
};

}  // namespace nopad
