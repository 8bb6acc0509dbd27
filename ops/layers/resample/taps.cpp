#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>

#include <nopad/ops/layers/resample/taps.h>

namespace nopad {
namespace {

/// Keys' cubic convolution kernel, where `coefficient` is the parameter usually called a.
template <typename T>
T compute_cubic_weight(T distance, T coefficient) {
  const T x = std::abs(distance);
  if (x < 1) return ((coefficient + 2) * x - (coefficient + 3)) * x * x + 1;
  return x < 2 ? coefficient * (((x - 5) * x + 8) * x - 4) : 0;
}

/// Returns the quantization step of ATen's uint8 resize: the smallest power of two at which
/// `max_weight` fits in int16.
template <typename T>
T compute_weight_step(T max_weight) {
  constexpr int kMaxBits = 22;
  int bits = 0;
  while (bits < kMaxBits && std::round(std::ldexp(max_weight, bits + 1)) <= INT16_MAX) ++bits;
  return std::ldexp(T{1}, -bits);
}

int64_t round_like_onnx(float position, OnnxRounding rounding) {
  constexpr float kTieTolerance = 1e-6F;  // The same tolerance as in ONNX Runtime.
  const float fraction = position - std::floor(position);
  const bool is_floor_or_ceil = rounding == OnnxRounding::kFloor || rounding == OnnxRounding::kCeil;
  if (!is_floor_or_ceil && std::abs(fraction - 0.5F) > kTieTolerance) return std::llround(position);
  const bool rounds_up = rounding == OnnxRounding::kCeil || rounding == OnnxRounding::kPreferCeil;
  return static_cast<int64_t>(rounds_up ? std::ceil(position) : std::floor(position));
}

/// Generates the taps, (input index, weight) pairs, of one axis. Positions are computed in T, as in
/// ATen. The `Filter` enum in taps.h documents the entries of `parameters`.
template <typename T>
class AxisFilter {
 public:
  AxisFilter(Filter filter, const double* parameters, int64_t input_size, int64_t output_size)
      : filter_(filter),
        parameters_(parameters),
        input_size_(input_size),
        output_size_(output_size) {}

  /// Calls `emit(input_index, weight)` for each input index that `output_index` reads.
  template <typename Emit>
  void operator()(int64_t output_index, const Emit& emit) const {
    if (filter_ >= Filter::kOnnxNearest) return interpolate_like_onnx(output_index, emit);
    if (filter_ >= Filter::kZeros)
      return emit(map_padded_index(output_index - get_int_parameter(0)), 1);
    if (filter_ >= Filter::kAverage) return average(output_index, emit);
    if (filter_ >= Filter::kAntialiasBilinear) return interpolate_antialiased(output_index, emit);
    if (input_size_ == output_size_ && filter_ != Filter::kBicubic) return emit(output_index, 1);
    if (filter_ >= Filter::kBilinear) return interpolate(output_index, emit);
    if (filter_ == Filter::kNearest && output_size_ == 2 * input_size_)
      return emit(output_index / 2, 1);
    const double center = filter_ == Filter::kNearest ? 0 : 0.5;
    const auto position = static_cast<float>((output_index + center) * get_size_ratio<float>());
    emit(std::min(static_cast<int64_t>(position), input_size_ - 1), 1);
  }

 private:
  int64_t get_int_parameter(int i) const { return static_cast<int64_t>(parameters_[i]); }

  template <typename Result>
  Result get_size_ratio() const {
    return parameters_[0] > 0 ? static_cast<Result>(parameters_[0])
                              : static_cast<Result>(input_size_) / output_size_;
  }

  int64_t map_padded_index(int64_t index) const {
    if (filter_ == Filter::kReplicate) return std::clamp<int64_t>(index, 0, input_size_ - 1);
    if (filter_ == Filter::kCircular) return (index % input_size_ + input_size_) % input_size_;
    if (filter_ == Filter::kReflect)
      return input_size_ - 1 - std::abs(input_size_ - 1 - std::abs(index));
    return index;
  }

  template <typename Emit>
  void average(int64_t output_index, const Emit& emit) const {
    const int64_t kernel_size = get_int_parameter(0), stride = get_int_parameter(1),
                  padding = get_int_parameter(2);
    const bool is_adaptive = filter_ == Filter::kAdaptiveAverage;
    const int64_t padded_start =
        is_adaptive ? output_index * input_size_ / output_size_ : output_index * stride - padding;
    const int64_t padded_end = is_adaptive
                                   ? ceil_div((output_index + 1) * input_size_, output_size_)
                                   : std::min(padded_start + kernel_size, input_size_ + padding);
    const int64_t first = std::max<int64_t>(padded_start, 0),
                  end = std::min(padded_end, input_size_);
    double divisor = parameters_[3];
    if (parameters_[3] == kExcludePadding) divisor = end - first;
    if (parameters_[3] == kIncludePadding) divisor = padded_end - padded_start;
    for (int64_t input_index = first; input_index < end; ++input_index)
      emit(input_index, 1 / divisor);
  }

  template <typename Emit>
  void interpolate(int64_t output_index, const Emit& emit) const {
    const bool is_cubic = filter_ == Filter::kBicubic;
    const T aligned_ratio =
        output_size_ > 1 ? static_cast<T>(input_size_ - 1) / (output_size_ - 1) : 0;
    T position = parameters_[1] != 0 ? aligned_ratio * output_index
                                     : get_size_ratio<T>() * (output_index + T{0.5}) - T{0.5};
    if (!is_cubic) position = std::max<T>(position, 0);
    emit_neighbors(position, is_cubic, -0.75, emit);
  }

  template <typename Emit>
  void emit_neighbors(T position, bool is_cubic, T coefficient, const Emit& emit) const {
    const int64_t floor_index =
        std::min(static_cast<int64_t>(std::floor(position)), input_size_ - 1);
    const T fraction = std::clamp<T>(position - floor_index, 0, 1);
    for (int64_t tap = is_cubic ? -1 : 0; tap <= (is_cubic ? 2 : 1); ++tap) {
      const T linear_weight = tap == 0 ? 1 - fraction : fraction;
      emit(std::clamp<int64_t>(floor_index + tap, 0, input_size_ - 1),
           is_cubic ? compute_cubic_weight<T>(fraction - tap, coefficient) : linear_weight);
    }
  }

  /// Divides by the scale in float32, like ONNX Runtime, so that ties round to the same pixel.
  float compute_onnx_position(float output_index) const {
    const auto scale = static_cast<float>(parameters_[0]);
    const auto coordinates = static_cast<OnnxCoordinates>(get_int_parameter(1));
    if (coordinates == OnnxCoordinates::kAsymmetric) return output_index / scale;
    if (coordinates != OnnxCoordinates::kHalfPixel && output_size_ == 1) return 0;
    if (coordinates == OnnxCoordinates::kAlignCorners)
      return output_index * (input_size_ - 1) / (output_size_ - 1);
    return (output_index + 0.5F) / scale - 0.5F;
  }

  template <typename Emit>
  void interpolate_like_onnx(int64_t output_index, const Emit& emit) const {
    if (parameters_[0] == 1) return emit(output_index, 1);
    const float position = compute_onnx_position(static_cast<float>(output_index));
    if (filter_ == Filter::kOnnxCubic) return emit_neighbors(position, true, parameters_[3], emit);
    const float clamped = std::clamp<float>(position, 0, input_size_ - 1);
    if (filter_ == Filter::kOnnxLinear) return emit_neighbors(clamped, false, 0, emit);
    emit(round_like_onnx(clamped, static_cast<OnnxRounding>(get_int_parameter(2))), 1);
  }

  /// The filter's support widens with the downscaling factor, and is truncated at the image edges.
  template <typename Emit>
  void interpolate_antialiased(int64_t output_index, const Emit& emit) const {
    const bool is_cubic = filter_ == Filter::kAntialiasBicubic;
    const T filter_scale = std::max<T>(get_size_ratio<T>(), 1),
            support = filter_scale * (is_cubic ? 2 : 1);
    const T center = get_size_ratio<T>() * (output_index + T{0.5});
    const auto first = std::max<int64_t>(std::llround(center - support), 0);
    const auto end = std::min<int64_t>(std::llround(center + support), input_size_);
    const auto weight = [&](int64_t input_index) {
      const T distance = (input_index - center + T{0.5}) / filter_scale;
      return is_cubic ? compute_cubic_weight<T>(distance, -0.5)
                      : std::max<T>(1 - std::abs(distance), 0);
    };
    T weight_sum = 0;
    for (int64_t input_index = first; input_index < end; ++input_index)
      weight_sum += weight(input_index);
    for (int64_t input_index = first; input_index < end; ++input_index)
      emit(input_index, weight(input_index) / weight_sum);
  }

  Filter filter_;
  const double* parameters_;
  int64_t input_size_, output_size_;
};

}  // namespace

template <typename T>
void TapLists<T>::append(Filter filter, const double* parameters, int64_t input_size,
                         int64_t output_size, bool is_transposed) {
  for (int64_t i = 0; i < kAxisParameterCount; ++i) {
    TORCH_CHECK_VALUE(std::abs(parameters[i]) <= INT32_MAX,
                      "resample: parameters must be within the int32 range, got ", parameters[i]);
  }
  using Index = decltype(Tap<T>::input_index);
  std::vector<std::pair<int64_t, Tap<T>>> entries;  // (list index, tap)
  const AxisFilter<T> generate_taps(filter, parameters, input_size, output_size);
  for (int64_t output_index = 0; output_index < output_size; ++output_index) {
    generate_taps(output_index, [&](int64_t input_index, double weight) {
      if (input_index < 0 || input_index >= input_size || weight == 0) return;
      const Tap<T> tap{static_cast<Index>(is_transposed ? output_index : input_index),
                       static_cast<T>(weight)};
      entries.emplace_back(is_transposed ? input_index : output_index, tap);
    });
  }
  if (filter <= Filter::kAntialiasBicubic && parameters[2] != 0) {  // quantize_weights
    T max_weight = 0;
    for (const auto& [list_index, tap] : entries) max_weight = std::max(max_weight, tap.weight);
    const T step = compute_weight_step(max_weight);
    for (auto& [list_index, tap] : entries) tap.weight = std::round(tap.weight / step) * step;
  }
  if (is_transposed) std::ranges::stable_sort(entries, {}, [](auto& entry) { return entry.first; });
  auto next = entries.begin();
  for (int64_t list_index = 0; list_index < (is_transposed ? input_size : output_size);
       ++list_index) {
    for (; next != entries.end() && next->first == list_index; ++next) taps.push_back(next->second);
    offsets.push_back(std::ssize(taps));
  }
}

template struct TapLists<float>;
template struct TapLists<double>;

}  // namespace nopad
