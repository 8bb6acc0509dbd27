#include <ostream>
#include <string_view>

#include <nopad/detection/graph/value.h>
#include <nopad/ops/runtime/per_image.h>

namespace nopad::detection {

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  constexpr std::array<std::string_view, 4> kTypeNames{"absent", "constant", "dense", "ragged"};
  return out << kTypeNames[shape.type] << ' ' << c10::IntArrayRef(shape.sizes);
}

std::optional<at::Tensor> Value::optional_tensor() const {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

const Layout& Value::ragged_layout() const {
  TORCH_CHECK_VALUE(layout, "expected a ragged input, got a dense tensor");
  return *layout;
}

Shape Value::first_sample_shape() const {
  if (layout) return Shape::make_nchw(Shape::kRagged, tensor.size(1), layout->sizes().at(0));
  Shape shape{Shape::kDense, tensor.sizes().vec()};
  shape.sizes.at(0) = 1;
  return shape;
}

Value Value::with_tensor(at::Tensor new_tensor) const {
  Value value(std::move(new_tensor));
  value.layout = layout;
  return value;
}

ImageBatch Value::to_image_batch() const {
  if (layout) return {tensor, *layout};
  if (tensor.dim() == 4) return from_dense(tensor);
  return from_dense(tensor.reshape({tensor.size(0), tensor.size(1), -1, 1}));
}

Value Value::with_image_batch(const ImageBatch& output) const {
  if (layout) return output;
  const at::Tensor dense = to_dense(output, output.layout().sizes().at(0));
  return tensor.dim() == 4 ? dense : dense.reshape(tensor.sizes());
}

}  // namespace nopad::detection
