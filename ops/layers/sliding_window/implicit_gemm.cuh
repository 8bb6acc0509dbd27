// Convolution as a GEMM on tensor cores. M is the output pixels of all images, N the output
// channels, and K the taps and input channels of a window. The LHS is gathered from the input as it
// is copied to shared memory, in a pipeline of several stages. T is the operands' element type.
#pragma once

#include <nopad/ops/layers/sliding_window/pixel_access.cuh>
#include <nopad/ops/runtime/tensor_core.cuh>

// Offsets in shared memory have 32 bits.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace nopad {
namespace {

inline constexpr int kGemmThreads = 128, kChunksPerRow = kGemmRowBytes / kGemmChunkBytes;

/// The position of an output pixel's window in the input.
struct alignas(16) WindowOrigin {
  uint32_t pixel;     // of tap (0, 0). It wraps around if that tap is padding.
  uint32_t row_step;  // the pixels between two rows of taps
  uint32_t tap_mask;  // the `make_tap_bits` of all taps that are inside the image
  int32_t residual_pixel;
};

__device__ __forceinline__ uint32_t make_tap_bits(int y, int x) {
  return (1U << kMaxGemmKernelSize << y) | (1U << x);
}

__device__ __forceinline__ WindowOrigin locate_window(const SlidingWindow& args, int64_t pixel) {
  if (pixel >= args.output_pixels) return {};
  const PixelPosition position = locate_pixel(args, static_cast<int32_t>(pixel));
  const ImageExtent& input = position.image.input;
  const int top = position.y * args.stride.y - args.padding.y;
  const int left = position.x * args.stride.x - args.padding.x;
  const auto find_inner_taps = [](int start, int tap_count, int dilation, int length) {
    uint32_t bits = 0;
    for (int tap = 0; tap < tap_count; ++tap, start += dilation)
      bits |= (start >= 0 && start < length ? 1U : 0U) << tap;
    return bits;
  };
  const auto width = static_cast<uint32_t>(input.width);
  return {input.offset + top * width + left, args.dilation.y * width,
          find_inner_taps(top, args.kernel.y, args.dilation.y, input.height) << kMaxGemmKernelSize |
              find_inner_taps(left, args.kernel.x, args.dilation.x, input.width),
          position.get_residual_pixel()};
}

/// Returns the byte offset of a chunk in a stage, which has the LHS rows and then the RHS rows. The
/// XOR puts one chunk of eight consecutive rows, which `load_matrices` reads, in distinct banks.
__device__ __forceinline__ int get_swizzled_offset(int row, int chunk) {
  return row * kGemmRowBytes + (chunk ^ (row % kChunksPerRow)) * kGemmChunkBytes;
}

/// One thread's part of copying consecutive K tiles to shared memory: one chunk of some rows.
/// Unless `is_aligned`, the input is read one element at a time, and synchronously.
template <typename T, GemmTile tile, bool is_aligned>
class StageLoader {
 public:
  __device__ StageLoader(const SlidingWindow& args, const WindowOrigin* origins, int first_channel)
      : args_(args),
        first_row_(static_cast<int>(threadIdx.x / kChunksPerRow)),
        chunk_(static_cast<int>(threadIdx.x % kChunksPerRow)),
        first_channel_(first_channel),
        channel_(chunk_ * kChunkElements) {
#pragma unroll
    for (int i = 0; i < tile.rows / kRowStep; ++i) origins_[i] = origins[first_row_ + i * kRowStep];
  }

  /// Starts to load the next K tile, if there is one, and always commits one group of copies.
  __device__ __forceinline__ void load_next(char* stages) {
    if (k_tile_ < args_.k_tile_count) {
      char* target = stages +
                     k_tile_ % tile.stage_count * (tile.rows + tile.columns) * kGemmRowBytes +
                     get_swizzled_offset(first_row_, chunk_);
      load_inputs(target);
      load_weights(target + tile.rows * kGemmRowBytes);
      ++k_tile_;
    }
    commit_async_copies();
  }

 private:
  static constexpr int kChunkElements = kGemmChunkBytes / sizeof(T);
  static constexpr int kRowStep = kGemmThreads / kChunksPerRow;
  using Chunk = AlignedVector<T, kChunkElements>;

  __device__ __forceinline__ void load_inputs(char* target) {
    const int padded_channels =
        (args_.input_channels + kChunkElements - 1) / kChunkElements * kChunkElements;
    for (; channel_ >= padded_channels; channel_ -= padded_channels) {
      if (++tap_x_ < args_.kernel.x) continue;
      tap_x_ = 0;
      ++tap_y_;
    }
    const bool is_within_k = tap_y_ < args_.kernel.y;
    const uint32_t tap_bits = make_tap_bits(is_within_k ? tap_y_ : 0, tap_x_);
    const T* input = static_cast<const T*>(args_.input.values) + channel_;
#pragma unroll
    for (const WindowOrigin& origin : origins_) {
      const bool is_valid = is_within_k && (origin.tap_mask & tap_bits) == tap_bits;
      const uint32_t pixel =
          is_valid ? origin.pixel + tap_y_ * origin.row_step + tap_x_ * args_.dilation.x : 0;
      const T* source = input + pixel * args_.input.stride;
      if constexpr (is_aligned) {
        copy_async(target, source, is_valid);
      } else {
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < kChunkElements; ++i)
          chunk.values[i] = is_valid && channel_ + i < args_.input_channels ? source[i] : T(0.0F);
        chunk.store(reinterpret_cast<T*>(target));
      }
      target += kRowStep * kGemmRowBytes;
    }
    channel_ += kChunksPerRow * kChunkElements;
  }

  /// Columns past the last channel repeat it. The epilogue skips them.
  __device__ __forceinline__ void load_weights(char* target) const {
    const T* weight = static_cast<const T*>(args_.weight.values) +
                      (k_tile_ * kChunksPerRow + chunk_) * kChunkElements;
#pragma unroll
    for (int row = 0; row < tile.columns; row += kRowStep) {
      const int channel = math::min(first_channel_ + first_row_ + row, args_.output_channels - 1);
      copy_async(target + row * kGemmRowBytes, weight + channel * args_.weight.stride, true);
    }
  }

  const SlidingWindow& args_;
  WindowOrigin origins_[tile.rows / kRowStep];
  int first_row_, chunk_, first_channel_;
  int k_tile_ = 0, channel_, tap_y_ = 0, tap_x_ = 0;  // the K position of the next chunk
};

/// The floats between two rows of a block's sums. The padding avoids bank conflicts.
template <GemmTile tile>
inline constexpr int kSumStride = tile.columns + 8;

/// The accumulators of one warp.
template <typename T, GemmTile tile>
class WarpTile {
 public:
  __device__ WarpTile()
      : first_row_(static_cast<int>(threadIdx.x / kWarpSize / kWarpColumns) * kRows),
        first_column_(static_cast<int>(threadIdx.x / kWarpSize % kWarpColumns) * kColumns) {}

  __device__ __forceinline__ void multiply(const char* stage) {
    const int lane = lane_id();
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerRow; chunk += 2) {
      uint32_t lhs[kRows / 16][4];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i)
        load_operand(lhs[i], stage, first_row_ + 16 * i + lane % 16, chunk + lane / 16);
#pragma unroll
      for (int j = 0; j < kColumns / 8; j += 2) {
        uint32_t rhs[4];  // two chunks for the columns of `j`, and two for those of `j + 1`
        load_operand(rhs, stage, tile.rows + first_column_ + 8 * (j + lane / 16) + lane % 8,
                     chunk + lane / 8 % 2);
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          multiply_accumulate<T>(sums_[i][j], lhs[i], rhs[0], rhs[1]);
          multiply_accumulate<T>(sums_[i][j + 1], lhs[i], rhs[2], rhs[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void store(float* block_sums) const {
    float* target = block_sums + (first_row_ + lane_id() / 4) * kSumStride<tile> + first_column_ +
                    lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        const float (&sums)[4] = sums_[i / 2][j];
        AlignedVector<float, 2>{{sums[i % 2 * 2], sums[i % 2 * 2 + 1]}}.store(
            target + 8 * i * kSumStride<tile> + 8 * j);
      }
    }
  }

 private:
  static constexpr int kWarpColumns = kGemmThreads / kWarpSize / tile.warp_rows;
  static constexpr int kRows = tile.rows / tile.warp_rows, kColumns = tile.columns / kWarpColumns;

  __device__ __forceinline__ static void load_operand(uint32_t (&words)[4], const char* stage,
                                                      int row, int chunk) {
    load_matrices(words, stage + get_swizzled_offset(row, chunk));
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& word : words) word = round_to_tf32(word);
    }
  }

  int first_row_, first_column_;
  float sums_[kRows / 16][kColumns / 8][4] = {};
};

/// Consecutive threads write consecutive channels, so that their stores coalesce.
template <GemmTile tile>
__device__ __forceinline__ void write_block(const SlidingWindow& args, const float* block_sums,
                                            const WindowOrigin* origins, int32_t first_pixel,
                                            int first_channel) {
  constexpr int kThreadsPerRow = tile.columns / kVectorChannels;
  const int column = static_cast<int>(threadIdx.x % kThreadsPerRow) * kVectorChannels;
  const int count = math::min(args.output_channels - first_channel - column, +kVectorChannels);
  const int row_count = count > 0 ? math::min(args.output_pixels - first_pixel, +tile.rows) : 0;
  const DeviceRows rows{const_cast<float*>(block_sums), kSumStride<tile>, DeviceRows::kFloat32,
                        true};
#pragma unroll 1
  for (int row = static_cast<int>(threadIdx.x / kThreadsPerRow); row < row_count;
       row += kGemmThreads / kThreadsPerRow) {
    ChannelVector sums;
    load_channels(rows, row, column, kVectorChannels, sums);
    run_epilogue<true>(args, first_pixel + row, origins[row].residual_pixel, first_channel + column,
                       count, sums);
  }
}

/// Shared memory holds the tile's origins, and then either the stages or the sums. nvcc rejects a
/// GemmTile as the template argument of a kernel.
template <typename T, int tile_index, bool is_aligned>
__global__ void __launch_bounds__(kGemmThreads)
    implicit_gemm_kernel(const __grid_constant__ SlidingWindow args, int64_t tile_count) {
  constexpr GemmTile tile = kGemmTiles[tile_index];
  auto* origins = reinterpret_cast<WindowOrigin*>(get_dynamic_shared_memory());
  char* stages = reinterpret_cast<char*>(origins + tile.rows);
  auto* block_sums = reinterpret_cast<float*>(stages);
  // Channels vary fastest, so blocks that read the same pixels run together, and share them in L2.
  const int column_tile_count = (args.output_channels + tile.columns - 1) / tile.columns;
  for (uint32_t index = blockIdx.x; index < tile_count; index += gridDim.x) {
    const auto first_pixel = static_cast<int32_t>(index / column_tile_count) * tile.rows;
    const auto first_channel = static_cast<int>(index % column_tile_count) * tile.columns;
    if (threadIdx.x < tile.rows)
      origins[threadIdx.x] = locate_window(args, int64_t{first_pixel} + threadIdx.x);
    __syncthreads();

    StageLoader<T, tile, is_aligned> loader(args, origins, first_channel);
    WarpTile<T, tile> warp;
#pragma unroll 1
    for (int stage = 1; stage < tile.stage_count; ++stage) loader.load_next(stages);
#pragma unroll 1
    for (int k_tile = 0; k_tile < args.k_tile_count; ++k_tile) {
      wait_for_async_copies<tile.stage_count - 2>();
      __syncthreads();  // All warps now see this stage, and have left the one that is loaded next.
      loader.load_next(stages);
      warp.multiply(stages +
                    k_tile % tile.stage_count * (tile.rows + tile.columns) * kGemmRowBytes);
    }

    __syncthreads();  // The sums overwrite the stages. Only empty groups of copies are pending.
    warp.store(block_sums);
    __syncthreads();
    write_block<tile>(args, block_sums, origins, first_pixel, first_channel);
    __syncthreads();  // The next tile overwrites the origins.
  }
}

template <typename T, int tile_index, bool is_aligned>
void launch_gemm_kernel(const SlidingWindow& args, Workspace& workspace) {
  static constexpr GemmTile tile = kGemmTiles[tile_index];
  static_assert(tile.rows <= kGemmThreads && tile.stage_count >= 2);
  const auto count_shared_bytes = [](int stage_count) {
    return tile.rows * static_cast<int>(sizeof(WindowOrigin)) +
           math::max(stage_count * (tile.rows + tile.columns) * kGemmRowBytes,
                     tile.rows * kSumStride<tile> * static_cast<int>(sizeof(float)));
  };
  const int64_t tile_count =
      ceil_div(args.output_pixels, tile.rows) * ceil_div(args.output_channels, tile.columns);
  TORCH_CHECK_VALUE(tile_count <= INT32_MAX, "conv2d: the output is too large for one launch");
  const auto kernel = implicit_gemm_kernel<T, tile_index, is_aligned>;
  allow_shared_bytes(kernel, count_shared_bytes(tile.stage_count));
  // A short K leaves stages unused, and so makes room for more blocks on a multiprocessor.
  launch_kernel<SlidingWindow, int64_t>(
      kernel,
      {static_cast<unsigned>(tile_count), kGemmThreads, workspace.stream(),
       count_shared_bytes(math::min(args.k_tile_count, +tile.stage_count))},
      args, tile_count);
}

template <typename T>
void launch_implicit_gemm(const SlidingWindow& args, Workspace& workspace) {
  // Synchronous loads need the occupancy of the smallest tile.
  if (!args.input.is_aligned || args.input_channels * sizeof(T) % kGemmChunkBytes != 0)
    return launch_gemm_kernel<T, 0, false>(args, workspace);
  if (args.tile_index == 0) return launch_gemm_kernel<T, 0, true>(args, workspace);
  if (args.tile_index == 1) return launch_gemm_kernel<T, 1, true>(args, workspace);
  launch_gemm_kernel<T, 2, true>(args, workspace);
}

}  // namespace
}  // namespace nopad
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
