// Splits a batch into sub-batches, and schedules them on threads.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

namespace nopad::detection {

/// Calls `run(first, count)` for consecutive ranges of images that cover the batch. `pixel_counts`
/// has one entry per image. At most `max_pixels` are in progress, unless one image alone has more.
///
/// If the sub-batches can be balanced over `thread_count` threads, they run concurrently, which
/// avoids a barrier after every layer. Otherwise they run sequentially with intra-op parallelism.
void for_each_sub_batch(c10::IntArrayRef pixel_counts, int64_t max_pixels, int thread_count,
                        c10::function_ref<void(size_t, size_t)> run);

}  // namespace nopad::detection
