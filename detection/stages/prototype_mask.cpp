#include <ATen/ops/zeros.h>

#include <algorithm>

#include <nopad/detection/stages/prototype_mask.h>

namespace nopad::detection {
namespace {

int64_t get_length(IndexRange range) { return range.end - range.begin; }

IndexRange shift_range(IndexRange range, int64_t offset) {
  return {range.begin + offset, range.end + offset};
}

/// Returns the indices below `grid_length` that are inside both the mask and the image.
IndexRange find_visible_range(const MaskAxis& axis, int64_t grid_length, int64_t image_size) {
  const auto count_indices_before = [&](int64_t pixel) {
    return partition_point(grid_length, [&](int64_t index) {
      return axis.to_image_coordinate(index) < static_cast<float>(pixel);
    });
  };
  return axis.find_mask_range(grid_length)
      .clamp_to(count_indices_before(0), count_indices_before(image_size));
}

/// Returns probabilities [detections, 1, size.height, size.width]. `visit_mask(detection, mask,
/// visitor)` must pass the row, column and logit of each covered output element to `visitor`.
at::Tensor render_masks(const std::vector<Detection>& detections, Size size,
                        const auto& visit_mask) {
  at::Tensor masks = at::zeros({std::ssize(detections), 1, size.height, size.width}, at::kFloat);
  auto* output = masks.data_ptr<float>();
  for (const Detection& detection : detections) {
    for (const auto& mask : detection.prototype_masks) {
      visit_mask(detection, *mask, [&](int64_t row, int64_t column, float logit) {
        float& probability = output[row * size.width + column];
        probability = std::max(probability, compute_mask_probability(logit));
      });
    }
    output += size.pixels();
  }
  return masks;
}

}  // namespace

PrototypeMask::PrototypeMask(const float* logits, const MaskAxis& y_axis, const MaskAxis& x_axis,
                             Size image_size)
    : y_axis_(y_axis),
      x_axis_(x_axis),
      image_size_(image_size),
      cell_rows_(y_axis.find_cell_range()),
      cell_columns_(x_axis.find_cell_range()) {
  // A head can predict a box whose corners are swapped. No pixel is inside such a box.
  if (get_length(cell_columns_) <= 0) return;
  for (int64_t row = cell_rows_.begin; row < cell_rows_.end; ++row) {
    const float* cells = logits + row * x_axis.cell_count;
    logits_.insert(logits_.end(), cells + cell_columns_.begin, cells + cell_columns_.end);
  }
}

PrototypeMask PrototypeMask::translate(int64_t top, int64_t left) const {
  PrototypeMask result = *this;
  result.top_ += top;
  result.left_ += left;
  return result;
}

IndexRange PrototypeMask::get_rows() const {
  return shift_range(y_axis_.find_mask_range(image_size_.height), top_);
}

IndexRange PrototypeMask::get_columns() const {
  return shift_range(x_axis_.find_mask_range(image_size_.width), left_);
}

void PrototypeMask::visit_pixels(Visitor visit) const {
  visit_grid(y_axis_, x_axis_, image_size_, [&](int64_t row, int64_t column, float logit) {
    visit(top_ + row, left_ + column, logit);
  });
}

void PrototypeMask::visit_box_cells(const Box<float>& box, int64_t mask_size, Visitor visit) const {
  const PastedMask<float> pasted(nullptr, mask_size, box);
  MaskAxis y_axis = y_axis_, x_axis = x_axis_;
  y_axis.set_box_grid(shift_range(pasted.rows, -top_), mask_size);
  x_axis.set_box_grid(shift_range(pasted.columns, -left_), mask_size);
  visit_grid(y_axis, x_axis, {mask_size, mask_size}, visit);
}

void PrototypeMask::visit_grid(const MaskAxis& y_axis, const MaskAxis& x_axis, Size grid,
                               Visitor visit) const {
  if (logits_.empty()) return;
  const auto find_stored_taps = [](const MaskAxis& axis, int64_t index, IndexRange stored_cells) {
    const auto [lower_cell, upper_cell, fraction] = axis.find_taps(axis.to_input_coordinate(index));
    const auto to_stored_index = [&](int64_t cell) {
      return std::clamp(cell, stored_cells.begin, stored_cells.end - 1) - stored_cells.begin;
    };
    return LinearTaps<float>{to_stored_index(lower_cell), to_stored_index(upper_cell), fraction};
  };
  const IndexRange rows = find_visible_range(y_axis, grid.height, image_size_.height);
  const IndexRange columns = find_visible_range(x_axis, grid.width, image_size_.width);
  std::vector<LinearTaps<float>> x_taps;
  x_taps.reserve(get_length(columns));
  for (int64_t column = columns.begin; column < columns.end; ++column)
    x_taps.push_back(find_stored_taps(x_axis, column, cell_columns_));
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const LinearTaps<float> y_taps = find_stored_taps(y_axis, row, cell_rows_);
    for (int64_t i = 0; i < std::ssize(x_taps); ++i) {
      visit(row, columns.begin + i,
            interpolate_logit(logits_.data(), get_length(cell_columns_), y_taps, x_taps[i]));
    }
  }
}

MaskPatch paste_prototype_masks(const Detection& detection, Size image_size) {
  const auto compute_union = [&](IndexRange (PrototypeMask::*get_range)() const, int64_t size) {
    IndexRange bounds{INT64_MAX, 0};
    for (const auto& mask : detection.prototype_masks) {
      const IndexRange range = (*mask.*get_range)();
      bounds = {std::min(bounds.begin, range.begin), std::max(bounds.end, range.end)};
    }
    return bounds.clamp_to(0, size);
  };
  const IndexRange rows = compute_union(&PrototypeMask::get_rows, image_size.height);
  const IndexRange columns = compute_union(&PrototypeMask::get_columns, image_size.width);
  MaskPatch patch{columns.begin, rows.begin, get_length(columns), get_length(rows), {}};
  patch.pixels.resize(patch.width * patch.height);
  for (const auto& mask : detection.prototype_masks) {
    mask->visit_pixels([&](int64_t row, int64_t column, float logit) {
      // Between 0 and this logit, the sigmoid can round to exactly 0.5, so it is evaluated.
      constexpr float kMinForegroundLogit = 1e-3F;
      const bool is_foreground =
          logit > kMinForegroundLogit || (logit > 0 && compute_mask_probability(logit) > 0.5F);
      if (is_foreground && row < rows.end && column < columns.end)
        patch.pixels[(row - patch.y) * patch.width + column - patch.x] = 1;
    });
  }
  return patch;
}

at::Tensor render_image_masks(const std::vector<Detection>& detections, Size image_size) {
  return render_masks(detections, image_size,
                      [](const Detection&, const PrototypeMask& mask,
                         PrototypeMask::Visitor visit) { mask.visit_pixels(visit); });
}

at::Tensor render_box_masks(const std::vector<Detection>& detections, int64_t mask_size) {
  return render_masks(
      detections, {mask_size, mask_size},
      [&](const Detection& box, const PrototypeMask& mask, PrototypeMask::Visitor visit) {
        mask.visit_box_cells({box.x1, box.y1, box.x2, box.y2}, mask_size, visit);
      });
}

}  // namespace nopad::detection
