// Argument checks and conversions that the box and ROI operators share.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include <nopad/nested/segments.h>
#include <nopad/ops/runtime/operator.h>

namespace nopad {

/// An expected shape, in which kAnySize matches a dimension of any size.
using ShapePattern = std::initializer_list<std::optional<c10::SymInt>>;
inline constexpr std::nullopt_t kAnySize = std::nullopt;

inline void check_tensor_shape(const char* op, const char* name, const at::Tensor& tensor,
                               ShapePattern expected) {
  const auto matches = [](const auto& size, const auto& actual) {
    return !size || *size == actual;
  };
  if (std::ranges::equal(expected, tensor.sym_sizes(), matches)) return;
  std::string pattern;
  for (const auto& size : expected)
    pattern += c10::str(pattern.empty() ? "" : ", ", size ? c10::str(*size) : "*");
  TORCH_CHECK_VALUE(false, op, ": ", name, " must have shape [", pattern, "], got ",
                    tensor.sym_sizes());
}

template <typename T>
void check_list_length(const char* op, const char* name, c10::ArrayRef<T> list, int64_t expected) {
  TORCH_CHECK_VALUE(std::ssize(list) == expected, op, ": ", name, " must have ", expected,
                    " entries, got ", list.size());
}

template <typename T>
void check_in_range(const char* op, const char* name, T value, int64_t min, int64_t max) {
  TORCH_CHECK_VALUE(value >= min && value <= max, op, ": ", name, " must be from ", min, " to ",
                    max, ", got ", value);
}

/// Converts tensors to contiguous kernel arguments, and owns the copies until it is destroyed.
class TensorWorkspace : public Workspace {
 public:
  using Workspace::Workspace;

  /// Returns the values of `tensor` as a contiguous array of T, or null for std::nullopt.
  template <typename T>
  const T* get_data(const std::optional<at::Tensor>& tensor) {
    if (!tensor) return nullptr;
    return tensors_.emplace_back(to_contiguous<T>(*tensor)).template const_data_ptr<T>();
  }

  template <typename T>
  const Box<T>* get_boxes(const at::Tensor& boxes) {
    return reinterpret_cast<const Box<T>*>(get_data<T>(boxes));
  }

  /// Checks that `offsets` ascend from 0 to tensor.size(0), and copies them to the device.
  const int64_t* upload_offsets(const char* name, c10::SymIntArrayRef offsets,
                                const at::Tensor& tensor) {
    check_offsets(name, to_concrete_ints(offsets), tensor.size(0));
    return upload(to_concrete_ints(offsets));
  }

 private:
  std::vector<at::Tensor> tensors_;
};

}  // namespace nopad
