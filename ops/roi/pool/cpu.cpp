#include <nopad/ops/roi/pool/geometry.h>
#include <nopad/ops/runtime/channel_blocks.h>
#include <nopad/ops/runtime/kernel.h>

namespace nopad {
namespace {

template <bool write_argmax, typename T>
void pool_bin(const RoiMaxForward<T>& args, const FeatureMap<T>& feature, ClosedRange rows,
              ClosedRange columns, int64_t pooled_offset) {
  using acc_t = OpMath<T>;
  const int64_t stride = feature.channel_stride;
  for_each_channel_block<acc_t>(args.rois.channels, stride == 1, [&]<typename Block>(Block block) {
    using V = typename Block::Value;
    using Index = IndexVector<acc_t, V>;
    const int64_t vector_stride = Block::kLanesPerVector > 1 ? Block::kLanesPerVector : stride;
    const auto first_index = static_cast<Bits<acc_t>>(feature.get_index(rows.first, columns.first));
    V maxima[Block::kVectorCount];
    Index indices[Block::kVectorCount];
    for (int i = 0; i < Block::kVectorCount; ++i) {
      maxima[i] = broadcast<V>(static_cast<acc_t>(-INFINITY));
      indices[i] = broadcast<Index>(first_index);
    }
    for (int y = rows.first; y <= rows.last; ++y) {
      for (int x = columns.first; x <= columns.last; ++x) {
        const T* input = feature.get_pixel(y, x) + block.first * stride;
        const auto index = broadcast<Index>(static_cast<Bits<acc_t>>(feature.get_index(y, x)));
#pragma GCC unroll 8
        for (int i = 0; i < Block::kVectorCount; ++i) {
          const V value = load<V>(input + i * vector_stride);
          const auto is_maximum = is_new_maximum(value, maxima[i]);
          maxima[i] = is_maximum ? value : maxima[i];
          if constexpr (write_argmax) indices[i] = is_maximum ? index : indices[i];
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Block::kVectorCount; ++i) {
      if constexpr (write_argmax) {
        store(args.argmax + pooled_offset + block[i], indices[i]);
      } else {
        store(args.output + pooled_offset + block[i], maxima[i]);
      }
    }
  });
}

template <typename T>
void run(const RoiMaxForward<T>& args, Workspace& /*workspace*/) {
  const Rois<T>& rois = args.rois;
  parallel_tasks(rois.box_count, [&](int64_t box_index, int /*thread*/) {
    const auto roi = rois.project_box(RoiPoolSampler{}, box_index);
    for (int y = 0; y < rois.bins_y; ++y) {
      for (int x = 0; x < rois.bins_x; ++x) {
        const ClosedRange rows = roi.y.get_pixel_range(y), columns = roi.x.get_pixel_range(x);
        const int64_t offset = rois.get_pooled_offset(roi.output_index, y, x);
        const bool is_empty = roi.feature_index < 0 || rows.empty() || columns.empty();
        if (args.output == nullptr) {
          // The backward pass never reads the argmax of an empty bin.
          if (!is_empty)
            pool_bin<true>(args, rois.features[roi.feature_index], rows, columns, offset);
        } else if (is_empty) {
          memset(static_cast<void*>(args.output + offset), 0, rois.channels * sizeof(T));
        } else {
          pool_bin<false>(args, rois.features[roi.feature_index], rows, columns, offset);
        }
      }
    }
  });
}

}  // namespace

NOPAD_FLOAT_KERNELS(RoiMaxForward)

}  // namespace nopad
