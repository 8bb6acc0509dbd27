#include <nopad/ops/boxes/anchors/kernels.h>
#include <nopad/ops/boxes/arguments.h>
#include <nopad/ops/pipeline.h>

namespace nopad {
namespace {

/// `grids` is [grids, 6]: height, width, stride_y, stride_x, first_anchor and anchor_count.
at::Tensor run_grid_anchors(const at::Tensor& cell_anchors, c10::SymIntArrayRef grids) {
  constexpr size_t kFieldCount = 6;
  check_boxes("grid_anchors", "cell_anchors", cell_anchors);
  TORCH_CHECK_VALUE(grids.size() % kFieldCount == 0, "grid_anchors: grids must have ", kFieldCount,
                    " entries per grid, got ", grids.size());
  c10::SymInt output_count = 0;
  for (size_t i = 0; i < grids.size(); i += kFieldCount)
    output_count += grids[i] * grids[i + 1] * grids[i + 5];  // height * width * anchor_count
  at::Tensor output = allocate_output({output_count, 4}, get_opmath_options(cell_anchors));
  if (output.is_meta()) return output;

  TensorWorkspace workspace(cell_anchors.device());
  std::vector<AnchorGridDescriptor> descriptors;
  int64_t begin = 0;
  for (size_t i = 0; i < grids.size(); i += kFieldCount) {
    const c10::IntArrayRef grid = to_concrete_ints(grids).slice(i, kFieldCount);
    TORCH_CHECK_VALUE(std::ranges::min(grid) >= 0,
                      "grid_anchors: the entries of a grid must be non-negative, got ", grid);
    check_in_range("grid_anchors", "anchor_count", grid[5], 0, cell_anchors.size(0) - grid[4]);
    const int64_t end = begin + grid[0] * grid[1] * grid[5];
    descriptors.push_back({begin, end, /*width*/ grid[1], /*stride_y*/ grid[2],
                           /*stride_x*/ grid[3], /*first_anchor*/ grid[4],
                           /*anchor_count*/ grid[5]});
    begin = end;
  }
  dispatch_opmath_type(output.scalar_type(), [&]<typename T>(T) {
    workspace.run(GridAnchors<T>{workspace.get_boxes<T>(cell_anchors),
                                 workspace.upload(descriptors), std::ssize(descriptors),
                                 output.size(0), box_data_ptr<T>(output)});
  });
  return output;
}

TORCH_LIBRARY_FRAGMENT(nopad, library) {
  define_operator(library, "grid_anchors(Tensor cell_anchors, SymInt[] grids) -> Tensor",
                  run_grid_anchors);
}

}  // namespace

at::Tensor ops::grid_anchors(const at::Tensor& cell_anchors, c10::ArrayRef<AnchorGrid> grids) {
  std::vector<int64_t> flat_grids;
  for (const AnchorGrid& grid : grids) {
    flat_grids.insert(flat_grids.end(), {grid.size.height, grid.size.width, grid.stride.height,
                                         grid.stride.width, grid.first_anchor, grid.anchor_count});
  }
  return call_operator<&run_grid_anchors>("nopad::grid_anchors", cell_anchors,
                                          to_sym_ints(flat_grids));
}

}  // namespace nopad
