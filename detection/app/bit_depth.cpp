#include <ATen/Dispatch_v2.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <numeric>

#include <nopad/detection/app/bit_depth.h>

namespace nopad::app {
namespace {

/// Up to this fraction of the pixels may be outliers: hot or dead pixels, or a line of them.
constexpr double kOutlierFraction = 2e-3;

/// A value range is image content, not noise, if its count is this multiple of the outlier limit.
constexpr double kConfidenceFactor = 5;

/// Calls `visit` with each value as a double in row-major order, without copying the image.
template <typename Visit>
void for_each_value(const at::Tensor& values, Visit visit) {
  const auto visit_typed = [&]<typename T>(T) {
    const auto pixels = values.accessor<const T, 3>();
    for (int64_t y = 0; y < pixels.size(0); ++y) {
      for (int64_t x = 0; x < pixels.size(1); ++x) {
        for (int64_t c = 0; c < pixels.size(2); ++c) visit(static_cast<double>(pixels[y][x][c]));
      }
    }
  };
  AT_DISPATCH_V2(values.scalar_type(), "for_each_value", AT_WRAP([&] { visit_typed(scalar_t{}); }),
                 AT_EXPAND(AT_ALL_TYPES), AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kHalf);
}

template <typename Predicate>
double count_values(const at::Tensor& values, Predicate predicate) {
  int64_t count = 0;
  for_each_value(values, [&](double value) { count += predicate(value) ? 1 : 0; });
  return static_cast<double>(count);
}

/// Returns the maximum outlier count: C * max(fraction * H * W, min(16, H * W / 16)).
double compute_outlier_limit(const at::Tensor& values, double fraction = kOutlierFraction) {
  const auto pixel_count = static_cast<double>(values.size(0) * values.size(1));
  return std::max(fraction * pixel_count, std::min(16.0, pixel_count / 16)) *
         static_cast<double>(values.size(2));
}

/// Returns 1 if `values` are in [0, 1] and 255 if they are in [0, 255], ignoring outliers. 255 also
/// requires many values >= kMinBrightValue, so that one pixel cannot switch between the scales.
std::optional<double> find_float_white_level(const at::Tensor& values) {
  constexpr double kMaxOvershoot = 0.1;  // resampling filters overshoot the range
  constexpr double kMinBrightValue = 16;
  const double outlier_limit = compute_outlier_limit(values);
  const auto is_in_range = [&](double white_level) {
    const auto is_outlier = [&](double value) {
      return value < -kMaxOvershoot * white_level || value > (1 + kMaxOvershoot) * white_level;
    };
    return count_values(values, is_outlier) <= outlier_limit;
  };
  if (is_in_range(1)) return 1;
  const double bright_count =
      count_values(values, [](double value) { return value >= kMinBrightValue; });
  if (is_in_range(255) && bright_count >= kConfidenceFactor * outlier_limit) return 255;
  return std::nullopt;
}

/// The number of bits of an integer type, without its sign bit.
int count_value_bits(at::ScalarType dtype) {
  return 8 * static_cast<int>(c10::elementSize(dtype)) - (at::isSignedType(dtype) ? 1 : 0);
}

/// Histograms of the bit width of the values, and of the minimum of each 2x2 block. A small bright
/// object fills entire blocks, whereas isolated hot pixels do not.
struct BitHistogram {
  using Counts = std::array<double, 66>;

  explicit BitHistogram(const at::Tensor& values) {
    const int64_t channel_count = values.size(2), row_length = values.size(1) * channel_count;
    std::vector<int> row(row_length), previous_row(row_length);  // bit widths
    int64_t column = 0;
    for_each_value(values, [&](double value) {
      negative_count += value < 0 ? 1 : 0;
      row[column] = value < 1 ? 0 : std::ilogb(value) + 1;
      ++value_counts[row[column]];
      if (const int64_t left = column - channel_count; left >= 0)
        ++block_counts[std::min(
            {row[column], row[left], previous_row[column], previous_row[left]})];
      if (++column < row_length) return;
      column = 0;
      row.swap(previous_row);
    });
  }

  Counts value_counts{}, block_counts{};
  double negative_count = 0;
};

/// Estimates how many bits the data has, since sensors of 10 to 14 bits store their values in the
/// low bits of 16. Each bit above the eighth adds a weight from 0 to 1 that grows with the number
/// of values that need it, so no single pixel changes the brightness abruptly. Returns nothing if
/// there are more negative values than outliers explain.
std::optional<double> estimate_bit_depth(const at::Tensor& values) {
  const BitHistogram histogram(values);
  const double value_limit = compute_outlier_limit(values);
  const double block_limit = compute_outlier_limit(values, /*fraction=*/0);
  if (histogram.negative_count > value_limit) return std::nullopt;
  const int dtype_bits = count_value_bits(values.scalar_type());
  double bit_depth = std::min(dtype_bits, 8);
  for (int bit = 8; bit < dtype_bits; ++bit) {
    // Values that use either of the dtype's top two bits imply its full bit depth.
    const int min_width = std::min(bit, dtype_bits - 2) + 1;
    const auto count_wide_values = [&](const BitHistogram::Counts& counts) {
      return std::reduce(counts.begin() + min_width, counts.end());
    };
    const double ratio = std::max(count_wide_values(histogram.value_counts) / value_limit,
                                  count_wide_values(histogram.block_counts) / block_limit);
    bit_depth += std::clamp((ratio - 1) / (kConfidenceFactor - 1), 0.0, 1.0);
  }
  return bit_depth;
}

/// Returns the weight of the estimated white level relative to `white_level`. It rises from 0 to 1
/// as the fraction of values >= `white_level` goes from 0.25 to 0.5, which implies another sensor.
double compute_saturation_weight(const at::Tensor& values, double white_level) {
  const double saturated = count_values(values, [&](double value) { return value >= white_level; });
  return std::clamp(4 * saturated / static_cast<double>(values.numel()) - 1, 0.0, 1.0);
}

}  // namespace

Uint8Image convert_to_uint8(const at::Tensor& values, std::optional<double> white_level) {
  const at::ScalarType dtype = values.scalar_type();
  if (dtype == at::kByte) return {values};
  const std::string context = c10::str(c10::getDtypeNames(dtype).first, " pixel values");
  TORCH_CHECK_VALUE(!values.is_complex(), context, " are not supported; convert them to real ones");
  double min = INFINITY, max = -INFINITY;
  for_each_value(values, [&](double value) {
    TORCH_CHECK_VALUE(!std::isnan(value), context, " contain NaN");
    min = std::min(min, value);
    max = std::max(max, value);
  });
  const std::string range = std::format("[{:g}, {:g}]", min, max);
  Uint8Image image{at::empty(values.sizes(), at::kByte)};
  const auto warn = [&](const std::string& message_suffix) {
    image.warnings.push_back(std::format("{} span {} and {}", context, range, message_suffix));
  };

  double estimate = 0, scale = 0, rounding_offset = 0;
  if (values.is_floating_point()) {
    const std::optional<double> float_level = find_float_white_level(values);
    TORCH_CHECK_VALUE(float_level, context, " must be in [0, 1] or [0, 255], got the range ", range,
                      "; rescale the image");
    estimate = *float_level;
    if (estimate > 1) warn("are interpreted on a scale of 0 to 255");
    scale = 255 / estimate;
    rounding_offset = 0.5;
  } else {
    const std::optional<double> bit_depth = estimate_bit_depth(values);
    TORCH_CHECK_VALUE(bit_depth, context, " must be non-negative, got the range ", range,
                      "; rescale the image");
    image.estimated_white_level = estimate = std::exp2(*bit_depth);
    const double weight = white_level ? compute_saturation_weight(values, *white_level) : 1;
    // The two white levels are interpolated geometrically.
    const double level = std::pow(estimate, weight) * std::pow(white_level.value_or(1), 1 - weight);
    scale = 256 / level;
    if (weight > 0 && max > 0 && (white_level || estimate < std::exp2(count_value_bits(dtype))))
      warn(std::format("are interpreted as {:g}-bit data", std::round(std::log2(level))));
  }
  if (max > min && (max - min) * 256 / estimate < 4)
    warn("cover fewer than 4 of the 256 output levels; increase the contrast");
  for_each_value(values, [&, output = image.pixels.data_ptr<uint8_t>()](double value) mutable {
    *output++ = static_cast<uint8_t>(std::clamp(value * scale + rounding_offset, 0.0, 255.0));
  });
  return image;
}

}  // namespace nopad::app
