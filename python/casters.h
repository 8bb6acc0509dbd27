// Converts between the C++ containers and their Python dataclasses, which share the same tensor.
#pragma once

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <nopad/detection/graph/value.h>
#include <nopad/detection/stages/result_fields.h>
#include <nopad/nested/box_batch.h>
#include <nopad/nested/image_batch.h>
#include <nopad/nested/token_batch.h>

namespace nopad {

/// A Python ImageBatch's cached Layout (image sizes and offsets), with its source `sizes` tuple.
struct CachedLayout {
  Layout layout;
  pybind11::object sizes;
};

}  // namespace nopad

namespace pybind11::detail {

/// A caster for a type that has no default constructor.
template <typename T>
class OptionalValueCaster {
 public:
  template <typename U>
  using cast_op_type = const T&;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): pybind11 loads before it converts
  operator const T&() const { return value.value(); }

 protected:
  std::optional<T> value;
};

template <>
struct type_caster<nopad::Size> {
  PYBIND11_TYPE_CASTER(nopad::Size, const_name("tuple[int, int]"));

  bool load(handle source, bool convert) {
    make_caster<std::pair<int64_t, int64_t>> pair;
    if (!pair.load(source, convert)) return false;
    std::tie(value.height, value.width) = cast_op<std::pair<int64_t, int64_t>>(pair);
    return true;
  }

  static handle cast(const nopad::Size& size, return_value_policy /*policy*/, handle /*parent*/) {
    return make_tuple(size.height, size.width).release();
  }
};

template <>
struct type_caster<nopad::Detections> {
  PYBIND11_TYPE_CASTER(nopad::Detections, const_name("dict[str, torch.Tensor]"));

  bool load(handle source, bool /*convert*/) {
    for (const auto& field : nopad::detection::get_result_fields()) {
      if (source.contains(field.key)) value.*field.tensor = source[field.key].cast<at::Tensor>();
    }
    return true;
  }

  static handle cast(const nopad::Detections& detections, return_value_policy /*policy*/,
                     handle /*parent*/) {
    dict result;
    for (const auto& field : nopad::detection::get_result_fields()) {
      if ((detections.*field.tensor).defined()) result[field.key] = detections.*field.tensor;
    }
    return result.release();
  }
};

template <>
struct type_caster<nopad::Layout> {
  PYBIND11_TYPE_CASTER(nopad::Layout, const_name("collections.abc.Sequence[tuple[int, int]]"));

  bool load(handle source, bool convert) {
    make_caster<std::vector<nopad::Size>> sizes;
    if (!sizes.load(source, convert)) return false;
    value = nopad::Layout(cast_op<std::vector<nopad::Size>&>(sizes));
    return true;
  }

  static handle cast(const nopad::Layout& layout, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return tuple(pybind11::cast(layout.sizes())).release();
  }
};

template <>
struct type_caster<nopad::ImageBatch> : OptionalValueCaster<nopad::ImageBatch> {
  static constexpr auto name = const_name("nopad._batches.image_batch.ImageBatch");
  static object python_type() {
    return module_::import("nopad._batches.image_batch").attr("ImageBatch");
  }

  bool load(handle source, bool /*convert*/) {
    if (!isinstance(source, python_type())) return false;
    const object sizes = source.attr("sizes");
    // getattr with a default would swallow a KeyboardInterrupt as well as an AttributeError.
    object cache = source.attr("__dict__").attr("get")("_layout");
    if (cache.is_none() || !cache.cast<const nopad::CachedLayout&>().sizes.is(sizes)) {
      cache = pybind11::cast(nopad::CachedLayout{sizes.cast<nopad::Layout>(), sizes});
      source.attr("_layout") = cache;
    }
    value.emplace(source.attr("values").cast<at::Tensor>(),
                  cache.cast<const nopad::CachedLayout&>().layout);
    return true;
  }

  static handle cast(const nopad::ImageBatch& batch, return_value_policy /*policy*/,
                     handle /*parent*/) {
    // This bypasses __init__, which would only repeat the validation.
    const object type = python_type();
    object result = type.attr("__new__")(type);
    const object sizes = pybind11::cast(batch.layout());
    result.attr("values") = batch.values();
    result.attr("sizes") = sizes;
    result.attr("_layout") = nopad::CachedLayout{batch.layout(), sizes};
    return result.release();
  }
};

template <>
struct type_caster<nopad::detection::Value> {
  PYBIND11_TYPE_CASTER(nopad::detection::Value,
                       const_name("nopad._batches.image_batch.ImageBatch | torch.Tensor"));

  bool load(handle source, bool convert) {
    if (source.is_none()) return true;
    make_caster<nopad::ImageBatch> batch;
    value = batch.load(source, convert) ? nopad::detection::Value(cast_op<nopad::ImageBatch>(batch))
                                        : nopad::detection::Value(source.cast<at::Tensor>());
    return true;
  }

  static handle cast(const nopad::detection::Value& value, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return (value.layout ? pybind11::cast(value.to_image_batch()) : pybind11::cast(value.tensor))
        .release();
  }
};

/// A caster for a batch whose Python class has `values` and `offsets`.
template <typename Batch>
struct OffsetBatchCaster : OptionalValueCaster<Batch> {
  bool load(handle source, bool /*convert*/) {
    if (!isinstance(source, type_caster<Batch>::python_type())) return false;
    this->value.emplace(source.attr("values").cast<at::Tensor>(),
                        source.attr("offsets").cast<std::vector<int64_t>>());
    return true;
  }

  static handle cast(const Batch& batch, return_value_policy /*policy*/, handle /*parent*/) {
    return type_caster<Batch>::python_type()(batch.values(), batch.offsets()).release();
  }
};

template <>
struct type_caster<nopad::BoxBatch> : OffsetBatchCaster<nopad::BoxBatch> {
  static constexpr auto name = const_name("nopad._batches.box_batch.BoxBatch");
  static object python_type() {
    return module_::import("nopad._batches.box_batch").attr("BoxBatch");
  }
};

template <>
struct type_caster<nopad::TokenBatch> : OffsetBatchCaster<nopad::TokenBatch> {
  static constexpr auto name = const_name("nopad._batches.token_batch.TokenBatch");
  static object python_type() {
    return module_::import("nopad._batches.token_batch").attr("TokenBatch");
  }
};

}  // namespace pybind11::detail
