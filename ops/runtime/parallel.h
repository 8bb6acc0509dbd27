#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>

namespace nopad {

/// Returns the number of threads that `parallel_tasks` may use.
int get_thread_count();

/// RAII guard that sets the calling thread's intra-op thread count to `count`, or to
/// `default_thread_count()` if `count` is empty.
class ThreadCountScope {
 public:
  explicit ThreadCountScope(std::optional<int> count);
  ~ThreadCountScope();
  ThreadCountScope(const ThreadCountScope&) = delete;
  ThreadCountScope& operator=(const ThreadCountScope&) = delete;

 private:
  int previous_count_;
};

/// Calls `run(task, thread)` for each task in [0, count) on torch's threads. `thread` can index
/// per-thread scratch memory. Each thread starts on a contiguous range of tasks, so that two
/// threads rarely page-fault on the same huge page, and then steals tasks for load balancing.
void parallel_tasks(int64_t count, c10::function_ref<void(int64_t, int)> run);

}  // namespace nopad
