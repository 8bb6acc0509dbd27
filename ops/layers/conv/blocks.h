// Runs a convolution's task in blocks of output tiles, whose temporary data stays in the cache.
#pragma once

#include <nopad/ops/layers/conv/kernels.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

/// `Kernel` is constructed from the arguments and the scratch memory. It has `hints`, `max_tiles`
/// for each block, and an `epilogue`, and `run` computes one block.
template <typename Kernel, typename T>
void convolve_in_blocks(const Convolve<T>& args) {
  ScratchAllocator scratch(args.scratch);
  const Kernel kernel(args, scratch);
  if (args.hints != nullptr) {
    *args.hints = kernel.hints;
    args.hints->scratch_bytes = scratch.size();
    return;
  }
  const int64_t multiple = kernel.hints.tile_multiple;
  TileRange block = args.range;
  block.end_chunk = math::min(block.end_chunk, kernel.hints.chunk_count);
  // The blocks have similar sizes, because a small one would reread the weights for little work.
  for (int64_t remaining = block.tile_count, block_count = ceil_div(remaining, kernel.max_tiles);
       remaining > 0; --block_count) {
    block.tile_count = math::min(round_up(ceil_div(remaining, block_count), multiple), remaining);
    kernel.run(block);
    block.first_tile += block.tile_count;
    remaining -= block.tile_count;
  }
  kernel.epilogue.flush();
}

/// Returns the block size nearest below `limit` that is a multiple of `multiple`, or a smaller one
/// if that covers the entire `plan`.
NOPAD_INLINE int64_t limit_block_tiles(const ConvPlan& plan, int64_t limit, int64_t multiple) {
  return math::min(limit / multiple * multiple, round_up(plan.tile_count, multiple));
}

}  // namespace
}  // namespace nopad
