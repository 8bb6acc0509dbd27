#include <ATen/Parallel.h>
#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include <nopad/ops/runtime/cpu_quota.h>
#include <nopad/ops/runtime/parallel.h>

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "at::parallel_for is serial unless this file is compiled with OpenMP"
#endif

namespace nopad {
namespace {

// A forked child would deadlock waiting for its parent's OpenMP workers. So they are stopped before
// `fork`, and restart on demand. If stopping fails, the child runs single-threaded.
thread_local bool has_stopped_workers = false;
thread_local bool is_openmp_unusable = false;

void stop_workers_before_fork() {
  has_stopped_workers = !is_openmp_unusable && omp_pause_resource_all(omp_pause_soft) == 0;
}

void reset_workers_in_child() {
  is_openmp_unusable = !has_stopped_workers;
  if (is_openmp_unusable) omp_set_num_threads(1);
}

[[maybe_unused]] const int kWorkerForkHandlers =
    pthread_atfork(stop_workers_before_fork, nullptr, reset_workers_in_child);

}  // namespace

int get_thread_count() {
  // Initialize now: lazy initialization in at::parallel_for would override a ThreadCountScope.
  at::internal::lazy_init_num_threads();
  return at::get_num_threads();
}

// at::set_num_threads would also set the count of every thread that starts later.
ThreadCountScope::ThreadCountScope(std::optional<int> count) : previous_count_(get_thread_count()) {
  if (!is_openmp_unusable) omp_set_num_threads(count ? *count : default_thread_count());
}

ThreadCountScope::~ThreadCountScope() { omp_set_num_threads(previous_count_); }

void parallel_tasks(int64_t count, c10::function_ref<void(int64_t, int)> run) {
  // A single task runs outside at::parallel_for, so that it can start a parallel region itself.
  if (count == 1) {
    run(0, 0);
    return;
  }
  struct alignas(64) Partition {
    std::atomic<int64_t> next_index{0};
  };
  const int64_t thread_count = std::min<int64_t>(count, get_thread_count());
  std::vector<Partition> partitions(thread_count);
  at::parallel_for(0, thread_count, 1, [&](int64_t thread, int64_t /*end*/) {
    for (int64_t i = 0; i < thread_count; ++i) {
      const int64_t owner = (thread + i) % thread_count;
      const int64_t begin = owner * count / thread_count;
      const int64_t size = (owner + 1) * count / thread_count - begin;
      std::atomic<int64_t>& next_index = partitions[owner].next_index;
      for (int64_t index = next_index++; index < size; index = next_index++)
        run(begin + index, static_cast<int>(thread));
    }
  });
}

}  // namespace nopad
