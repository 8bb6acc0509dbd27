// YOLO masks: computes logits = prototypes @ coefficients inside each box, then upsamples them.
#include <nopad/ops/roi/prototypes/geometry.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

struct Mask {
  NOPAD_INLINE Mask(const AssembleMasks& args, int64_t index, float* scratch)
      : image_index(find_segment(args.offsets, args.image_count, index)),
        image(args.images[image_index]),
        y{args.boxes[index].y1, args.boxes[index].y2, image.stride, image.prototype_size.y,
          image.offset_y,       image.scale_y,        args.crop},
        x{args.boxes[index].x1, args.boxes[index].x2, image.stride, image.prototype_size.x,
          image.offset_x,       image.scale_x,        args.crop},
        logits{scratch + index * args.max_prototype_size.y * args.max_prototype_size.x,
               args.max_prototype_size.x} {
    if (args.mode != MaskOutput::kBox) return;
    const PastedMask<float> pasted(nullptr, image.output_size.x, args.original_boxes[index]);
    y.set_box_grid(pasted.rows, image.output_size.y);
    x.set_box_grid(pasted.columns, image.output_size.x);
  }

  int64_t image_index;
  PrototypeImage image;
  MaskAxis y, x;
  StridedRows<float> logits;
};

NOPAD_INLINE void compute_logit_row(const AssembleMasks& args, int64_t index, int64_t row,
                                    float* scratch) {
  const Mask mask(args, index, scratch);
  const IndexRange rows = mask.y.find_cell_range(), columns = mask.x.find_cell_range();
  if (row < rows.begin || row >= rows.end) return;
  const float* coefficients = args.coefficients + index * args.channels;
  const int64_t row_start = mask.image.prototype_pixel_offset + row * mask.image.prototype_size.x;
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    const float* values = args.prototypes + (row_start + column) * args.channels;
    float sum = 0;
    for (int64_t c = 0; c < args.channels; ++c) sum += coefficients[c] * values[c];
    mask.logits[row][column] = mask.y.keeps_cell(row) && mask.x.keeps_cell(column) ? sum : 0;
  }
}

NOPAD_INLINE void write_output_row(const AssembleMasks& args, int64_t index, int64_t row,
                                   float* scratch) {
  const Mask mask(args, index, scratch);
  const Dim2 size = mask.image.output_size;
  const bool writes_max = args.mode == MaskOutput::kRowMax;
  if (row >= size.y && !writes_max) return;
  float* output = writes_max
                      ? args.output + index * args.max_output_height + row
                      : args.output + mask.image.output_offset +
                            ((index - args.offsets[mask.image_index]) * size.y + row) * size.x;
  for (int64_t column = 0; column < (writes_max ? 1 : size.x); ++column) output[column] = 0;
  const bool writes_logits = args.mode == MaskOutput::kLogits;
  const auto rows = writes_logits ? mask.y.find_cell_range() : mask.y.find_mask_range(size.y);
  if (row < rows.begin || row >= rows.end) return;
  const auto columns = writes_logits ? mask.x.find_cell_range() : mask.x.find_mask_range(size.x);
  const LinearTaps<float> taps_y = mask.y.find_taps(mask.y.to_input_coordinate(row));
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    if (writes_logits) {
      output[column] = mask.logits[row][column];
      continue;
    }
    const float logit = interpolate_logit(mask.logits.values, mask.logits.stride, taps_y,
                                          mask.x.find_taps(mask.x.to_input_coordinate(column)));
    if (writes_max) {
      *output = math::max(*output, logit);
    } else {
      output[column] = compute_mask_probability(logit);
    }
  }
}

void run(const AssembleMasks& args, Workspace& workspace) {
  constexpr int64_t kRowsPerTask = 32;
  const int64_t logit_rows = args.max_prototype_size.y, output_rows = args.max_output_height;
  auto* logits =
      workspace.allocate<float>(args.mask_count * logit_rows * args.max_prototype_size.x);
  for_each_index(
      workspace, args.mask_count * logit_rows,
      [=] NOPAD_DEVICE(int64_t i) {
        compute_logit_row(args, i / logit_rows, i % logit_rows, logits);
      },
      kRowsPerTask);
  for_each_index(
      workspace, args.mask_count * output_rows,
      [=] NOPAD_DEVICE(int64_t i) {
        write_output_row(args, i / output_rows, i % output_rows, logits);
      },
      kRowsPerTask);
}

}  // namespace

NOPAD_KERNEL(AssembleMasks)

}  // namespace nopad
