#include <algorithm>
#include <atomic>
#include <exception>

#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/scalar.h>
#include <nopad/ops/runtime/task_graph.h>

namespace nopad {
namespace {

void pause_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

/// The state that the threads of one `run` share. A task's writes become visible to its dependents
/// through the release store and the acquire load of kDone.
class TaskGraph::Run {
 public:
  Run(int64_t task_count, c10::function_ref<void(int64_t, int)> run_task)
      : states_(task_count), run_task_(run_task) {}

  bool is_pending(int64_t task) const {
    return states_[task].value.load(std::memory_order_relaxed) == kPending;
  }
  bool is_done(int64_t task) const {
    return states_[task].value.load(std::memory_order_acquire) == kDone;
  }

  /// Runs `task`, whose dependencies must be done, unless another thread has started it.
  void try_run(int64_t task, int thread) {
    std::atomic<int>& state = states_[task].value;
    if (int expected = kPending; !state.compare_exchange_strong(expected, kRunning)) return;
    try {
      if (!has_failed_) run_task_(task, thread);
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
    if (state.exchange(kDone) == kAwaited) state.notify_all();
  }

  /// Waits for a `task` that has started. It spins for about as long as a small task takes, and
  /// then sleeps, in case the task's thread needs this core.
  void wait_until_done(int64_t task) {
    constexpr int kMaxSpins = 1 << 12;
    for (int spin = 0; spin < kMaxSpins; ++spin) {
      if (is_done(task)) return;
      pause_processor();
    }
    std::atomic<int>& state = states_[task].value;
    int expected = kRunning;
    state.compare_exchange_strong(expected, kAwaited);
    while (!is_done(task)) state.wait(kAwaited, std::memory_order_acquire);
  }

  void rethrow_error() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  static constexpr int kPending = 0, kRunning = 1, kAwaited = 2, kDone = 3;

  struct alignas(64) State {
    std::atomic<int> value = kPending;
  };

  std::vector<State> states_;
  c10::function_ref<void(int64_t, int)> run_task_;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr error_;
};

class TaskGraph::Worker {
 public:
  Worker(const TaskGraph& graph, Run& run, int thread)
      : graph_(&graph), run_(&run), thread_(thread) {}

  /// Runs share `index` of `count` of each stage, and then helps until all tasks are done.
  void run_share(int64_t index, int64_t count) {
    for (const Stage& stage : graph_->stages_) {
      const int64_t size = stage.tasks.end - stage.tasks.first;
      const int64_t first = stage.tasks.first + ceil_div(index * size, count);
      const int64_t end = stage.tasks.first + ceil_div((index + 1) * size, count);
      if (first == end) continue;
      complete_prefix(stage.barrier);
      // A task at the edge of the share may need a neighbor's task, so the others go first.
      for (int64_t task = first; task < end; ++task) {
        if (run_->is_pending(task) && is_ready(task)) run_->try_run(task, thread_);
      }
      for (int64_t task = first; task < end; ++task) run_if_pending(task);
    }
    complete_prefix(graph_->size());
  }

 private:
  c10::ArrayRef<TaskRange> get_dependencies(int64_t task) const {
    const Task& entry = graph_->tasks_[task];
    return c10::ArrayRef(graph_->dependencies_)
        .slice(entry.first_dependency, entry.end_dependency - entry.first_dependency);
  }

  bool is_ready(int64_t task) const {
    for (const auto [first, end] : get_dependencies(task)) {
      for (int64_t other = std::max(first, done_count_); other < end; ++other) {
        if (!run_->is_done(other)) return false;
      }
    }
    return true;
  }

  // These three recurse only into earlier stages, and never past the last barrier.
  // NOLINTBEGIN(misc-no-recursion)
  void run_if_pending(int64_t task) {
    if (!run_->is_pending(task)) return;
    complete_prefix(graph_->stages_[graph_->tasks_[task].stage].barrier);
    for (const auto [first, end] : get_dependencies(task)) {
      for (int64_t other = std::max(first, done_count_); other < end; ++other) complete(other);
    }
    run_->try_run(task, thread_);
  }

  void complete(int64_t task) {
    run_if_pending(task);
    // Owners work through their shares in ascending order, so this helps from the other end.
    const TaskRange siblings = graph_->stages_[graph_->tasks_[task].stage].tasks;
    for (int64_t other = siblings.end - 1; other >= siblings.first; --other) {
      if (run_->is_done(task)) return;
      run_if_pending(other);
    }
    run_->wait_until_done(task);
  }

  void complete_prefix(int64_t task_count) {
    while (done_count_ < task_count) {
      const int64_t task = done_count_;
      complete(task);
      done_count_ = std::max(done_count_, task + 1);
    }
  }
  // NOLINTEND(misc-no-recursion)

  const TaskGraph* graph_;
  Run* run_;
  int thread_;
  int64_t done_count_ = 0;  // This thread has seen that all tasks below this index are done.
};

void TaskGraph::add_stage(int64_t completed_stage_count) {
  // A limit on how far a thread runs ahead also limits the depth of the workers' recursion.
  constexpr int64_t kMaxOverlappingStages = 8;
  const int64_t count =
      std::max(completed_stage_count, std::ssize(stages_) - kMaxOverlappingStages);
  int64_t barrier = count > 0 ? stages_.at(count - 1).tasks.end : 0;
  if (!stages_.empty()) barrier = std::max(barrier, stages_.back().barrier);
  stages_.push_back({{size(), size()}, barrier});
}

void TaskGraph::add_task(c10::ArrayRef<TaskRange> dependencies) {
  const size_t first_dependency = dependencies_.size();
  for (const TaskRange& range : dependencies) {
    if (range.end > stages_.back().barrier) dependencies_.push_back(range);
  }
  tasks_.push_back({std::ssize(stages_) - 1, first_dependency, dependencies_.size()});
  stages_.back().tasks.end = size();
}

void TaskGraph::run(c10::function_ref<void(int64_t, int)> run_task) const {
  const int thread_count = get_thread_count();
  if (thread_count == 1 || tasks_.size() == stages_.size()) {
    for (int64_t task = 0; task < size(); ++task) run_task(task, 0);
    return;
  }
  Run run(size(), run_task);
  parallel_tasks(thread_count, [&](int64_t share, int thread) {
    Worker(*this, run, thread).run_share(share, thread_count);
  });
  run.rethrow_error();
}

}  // namespace nopad
