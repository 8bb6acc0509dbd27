// The AMX microkernel. Inline assembly lets it compile without AMX in the target flags. Registers
// tmm0-3 hold the 32x32 accumulators, tmm4-5 the LHS, and tmm6-7 the RHS.
#pragma once

#include <nopad/ops/layers/conv/low_precision/packing.h>
#include <nopad/ops/layers/conv/low_precision/prefetch.h>

namespace nopad {
namespace {

/// RAII guard that configures the calling thread's tile registers. `Acc` is float for bfloat16
/// operands, and int32_t for uint8 times int8.
template <typename Acc>
class AmxTiles {
 public:
  static constexpr int64_t kTileSize = 16, kColumns = 2 * kTileSize;

  AmxTiles() {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const config;
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~AmxTiles() { asm volatile("tilerelease"); }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  static void schedule_prefetches(Prefetcher& prefetcher, const QuantizedBlock& block) {
    prefetcher.set_batch_count(ceil_div(block.width, kColumns) * block.k_size / kTileSize);
  }

  /// Computes `output` = `lhs` (32 rows) @ `block`[:, column : column + 32] + `partial_sums`. If
  /// only 16 columns of `block` remain, the second panel is skipped.
  void multiply(StridedRows<const Word32> lhs, const QuantizedBlock& block, int64_t column,
                const PartialSums<Acc>& partial_sums, StridedRows<Acc> output,
                Prefetcher& prefetcher) const {
    const bool has_second_panel = column + kTileSize < block.width;
    const Word32* panel = block.values + column * block.k_size;
    init_accumulator<0>(partial_sums, column);
    init_accumulator<1>(partial_sums, column);
    if (has_second_panel) {
      init_accumulator<2>(partial_sums, column);
      init_accumulator<3>(partial_sums, column);
    }
    Prefetcher local_prefetcher = prefetcher;  // a copy can stay in registers
    for (int64_t k = 0; k < block.k_size; k += kTileSize) {
      load_weights<6>(panel + k * kTileSize);
      load_tile<4>(lhs[0] + k, lhs.stride);
      accumulate<0>();
      load_tile<5>(lhs[kTileSize] + k, lhs.stride);
      accumulate<1>();
      if (has_second_panel) {
        load_weights<7>(panel + (block.k_size + k) * kTileSize);
        accumulate<2>();
        accumulate<3>();
      }
      local_prefetcher.issue_batch();
    }
    prefetcher = local_prefetcher;
    store_tile<0>(output);
    store_tile<1>(output);
    if (has_second_panel) {
      store_tile<2>(output);
      store_tile<3>(output);
    }
  }

 private:
  template <int tile, typename T>
  NOPAD_INLINE static void load_tile(const T* source, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2"
                 :
                 : "r"(source), "r"(stride * sizeof(T)), "i"(tile)
                 : "memory");
  }

  /// The T1 hint keeps the weights, which each row tile reads once, from evicting the LHS from L1.
  template <int tile>
  NOPAD_INLINE static void load_weights(const Word32* source) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(source), "r"(int64_t{64}), "i"(tile));
  }

  template <int tile>
  NOPAD_INLINE static void accumulate() {
    if constexpr (std::is_same_v<Acc, float>) {  // NOLINT(bugprone-branch-clone)
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(tile), "i"(4 + tile % 2), "i"(6 + tile / 2));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(tile), "i"(4 + tile % 2), "i"(6 + tile / 2));
    }
  }

  template <int tile>
  NOPAD_INLINE static void init_accumulator(const PartialSums<Acc>& sums, int64_t column) {
    if (sums.accumulate) {
      load_tile<tile>(sums.values + tile % 2 * sums.stride * 16 + column + int64_t{tile / 2} * 16,
                      sums.stride);
    } else {
      asm volatile("tilezero %%tmm%c0" : : "i"(tile));
    }
  }

  template <int tile>
  NOPAD_INLINE static void store_tile(StridedRows<Acc> output) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)"
                 :
                 : "r"(output[int64_t{tile % 2} * 16] + int64_t{tile / 2} * 16),
                   "r"(output.stride * sizeof(Acc)), "i"(tile)
                 : "memory");
  }
};

}  // namespace
}  // namespace nopad
