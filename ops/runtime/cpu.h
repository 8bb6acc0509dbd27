// The CPU implementation of the kernel helpers. Include kernel.h instead of this file.
#pragma once

#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/task_kernel.h>

#define NOPAD_DEVICE

namespace nopad {
namespace {

/// Calls `body(index)` for each index in [0, count), in parallel tasks of `grain_size` indices.
template <typename Body>
void for_each_index(Workspace& /*workspace*/, int64_t count, const Body& body,
                    int64_t grain_size = 4096) {
  parallel_tasks(ceil_div(count, grain_size), [&](int64_t task, int /*thread*/) {
    const int64_t end = math::min(count, (task + 1) * grain_size);
    for (int64_t index = task * grain_size; index < end; ++index) body(index);
  });
}

template <typename Unsigned>
void atomic_max(Unsigned* target, Unsigned value) {
  Unsigned current = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (current < value && !__atomic_compare_exchange_n(target, &current, value, true,
                                                         __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

}  // namespace
}  // namespace nopad
