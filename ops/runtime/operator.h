// Helpers for the host code of operators: registration, dispatch and argument checks.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <string>

#include <nopad/ops/runtime/box.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/workspace.h>

namespace nopad {

/// Defines an operator and registers it for every dispatch key. `implementation` is its C++
/// function: it checks the arguments, allocates the outputs and, except for meta tensors, runs the
/// kernels.
template <typename Function>
void define_operator(
    torch::Library& library, const std::string& schema, Function* implementation,
    torch::CppFunction autograd = torch::autograd::autogradNotImplementedFallback()) {
  using Key = c10::DispatchKey;
  const std::string name = schema.substr(0, schema.find('('));
  // cudagraph_unsafe: a captured graph would outlive the arrays that `Workspace::upload` copies.
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
    library.impl(name.c_str(), torch::dispatch(key, implementation));
  }
  library.impl(name.c_str(), torch::dispatch(Key::Autograd, std::move(autograd)));
  // Kernels accept any floating dtype and compute in float32 or float64, so autocast falls through.
  for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA}) {
    library.impl(name.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

/// Calls operator `name` through the dispatcher. `implementation` provides the C++ signature.
template <auto implementation, typename... Args>
auto call_operator(const char* name, Args&&... args) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(name, "")
                                 .typed<std::remove_pointer_t<decltype(implementation)>>();
  return handle.call(std::forward<Args>(args)...);
}

inline c10::SymIntArrayRef to_sym_ints(c10::IntArrayRef values) {
  return c10::fromIntArrayRefSlow(values);
}

inline c10::IntArrayRef to_concrete_ints(c10::SymIntArrayRef values) {
  return C10_AS_INTARRAYREF_SLOW(values);
}

/// Returns the total pixel count of `sizes`, a flat list of (height, width) pairs.
inline c10::SymInt count_pixels(c10::SymIntArrayRef sizes) {
  c10::SymInt pixels = 0;
  for (size_t i = 0; i + 1 < sizes.size(); i += 2) pixels += sizes[i] * sizes[i + 1];
  return pixels;
}

inline void check_same_device(const char* op_name, const char* name, const at::Tensor& tensor,
                              const char* other_name, const at::Tensor& other) {
  TORCH_CHECK_VALUE(tensor.device() == other.device(), op_name, ": ", name, " is on device ",
                    tensor.device(), " but ", other_name, " is on ", other.device());
}

inline void check_floating(const char* op_name, const char* name, const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16,
      op_name, ": ", name, " must have dtype float32, float64, float16 or bfloat16, got ", dtype);
}

inline void check_boxes(const char* op_name, const char* name, const at::Tensor& boxes) {
  TORCH_CHECK_VALUE(boxes.dim() == 2 && boxes.sym_size(1) == 4, op_name, ": ", name,
                    " must be [boxes, 4], got ", boxes.sym_sizes());
  check_floating(op_name, name, boxes);
}

/// Returns `tensor`'s options with its OpMath dtype: float64 for float64, otherwise float32.
inline at::TensorOptions get_opmath_options(const at::Tensor& tensor) {
  return tensor.options().dtype(tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

/// Returns `tensor` as a contiguous tensor with element type T.
template <typename T>
at::Tensor to_contiguous(const at::Tensor& tensor) {
  return tensor.to(c10::CppTypeToScalarType<T>::value).contiguous();
}

template <typename T>
Box<T>* box_data_ptr(const at::Tensor& boxes) {
  return reinterpret_cast<Box<T>*>(boxes.data_ptr<T>());
}

/// Calls `body(T{})`, where T is the OpMath type of `dtype`.
template <typename Body>
void dispatch_opmath_type(at::ScalarType dtype, const Body& body) {
  dtype == at::kDouble ? body(double{}) : body(float{});
}

/// Calls `body(T{})`, where T is the element type of a `dtype` that `check_floating` accepts.
template <typename Body>
void dispatch_float_type(at::ScalarType dtype, const Body& body) {
  if (dtype == at::kHalf) {
    body(c10::Half{});
  } else if (dtype == at::kBFloat16) {
    body(c10::BFloat16{});
  } else {
    dispatch_opmath_type(dtype, body);
  }
}

}  // namespace nopad
