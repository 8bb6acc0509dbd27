#include <nopad/ops/boxes/anchors/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <typename T>
NOPAD_INLINE Box<T> compute_anchor(const GridAnchors<T>& args, int64_t index) {
  const AnchorGridDescriptor* grids = args.grids;
  const AnchorGridDescriptor& grid = grids[partition_point(
      args.grid_count, [=](int64_t i) { return grids[i].output_end <= index; })];
  const int64_t cell = (index - grid.output_begin) / grid.anchor_count;
  const int64_t anchor_index = (index - grid.output_begin) % grid.anchor_count;
  const int64_t cell_y = cell / grid.width;
  const auto y = static_cast<T>(cell_y * grid.stride_y);
  const auto x = static_cast<T>(cell % grid.width * grid.stride_x);
  const Box<T> anchor = args.cell_anchors[grid.first_anchor + anchor_index];
  return {x + anchor.x1, y + anchor.y1, x + anchor.x2, y + anchor.y2};
}

template <typename T>
void run(const GridAnchors<T>& args, Workspace& workspace) {
  for_each_index(workspace, args.output_count,
                 [=] NOPAD_DEVICE(int64_t i) { args.output[i] = compute_anchor(args, i); });
}

}  // namespace

NOPAD_KERNEL(GridAnchors<float>)
NOPAD_KERNEL(GridAnchors<double>)

}  // namespace nopad
