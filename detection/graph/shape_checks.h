// Checks on operator inputs and attributes. Errors report the expected and the actual value.
#pragma once

#include <algorithm>
#include <functional>

#include <nopad/detection/graph/graph.h>
#include <nopad/detection/graph/value.h>

namespace nopad::detection {

/// Returns the product of `sizes` as a double, so that untrusted sizes cannot overflow.
inline double count_elements(c10::IntArrayRef sizes) {
  return std::ranges::fold_left(sizes, 1.0, std::multiplies());
}

inline void check_rank(std::string_view name, const Shape& shape, int64_t rank) {
  TORCH_CHECK_VALUE(shape.rank() == rank, name, " must have ", rank, " dimensions, got ", shape);
}

inline void check_ragged(std::string_view name, const Shape& shape) {
  TORCH_CHECK_VALUE(shape.type == Shape::kRagged, name, " must be ragged, got ", shape);
}

inline void check_constant(std::string_view name, const Shape& shape, int64_t rank) {
  TORCH_CHECK_VALUE(shape.type == Shape::kConstant, name, " must be constant, got ", shape);
  check_rank(name, shape, rank);
}

/// Checks that an optional weight or bias is omitted, or is a constant of shape `sizes`.
inline void check_optional_weight(std::string_view name, const Shape& shape,
                                  c10::IntArrayRef sizes) {
  if (shape.type != Shape::kAbsent) check_equal(name, shape, {Shape::kConstant, sizes.vec()});
}

inline void check_divisible(std::string_view name, int64_t value, std::string_view divisor_name,
                            int64_t divisor) {
  TORCH_CHECK_VALUE(divisor >= 1, divisor_name, " must be positive, got ", divisor);
  TORCH_CHECK_VALUE(value % divisor == 0, name, " (", value, ") must be divisible by ",
                    divisor_name, " (", divisor, ")");
}

inline void check_size_range(std::string_view name, Size size, int64_t min, int64_t max) {
  for (const auto axis : kSpatialAxes) check_range(name, size.*axis, min, max);
}

inline void check_permutation(std::string_view name, c10::IntArrayRef dims, int64_t rank) {
  TORCH_CHECK_VALUE(std::ranges::is_permutation(dims, std::views::iota(int64_t{0}, rank)), name,
                    " must be a permutation of 0 to ", rank - 1, ", got ", dims);
}

inline void check_same_layout(const Layout& first, const Layout& second) {
  TORCH_CHECK_VALUE(first == second, "the images differ in size: ", first, " and ", second);
}

/// Returns the `dim` attribute. Throws if it is the batch dimension, or H or W of a ragged `input`.
inline int64_t parse_dim_attribute(const Node& node, const Shape& input) {
  const auto dim = node.get<int64_t>("dim");
  const int64_t max_dim = input.type == Shape::kRagged ? 1 : input.rank() - 1;
  check_range("dim", dim, input.is_batched() ? 1 : 0, max_dim);
  return dim;
}

}  // namespace nopad::detection
