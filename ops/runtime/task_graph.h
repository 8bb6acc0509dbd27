// Runs dependent tasks in one parallel region, without a barrier between layers.
//
// Tasks are added in stages, and depend only on tasks of earlier stages. Each thread owns the same
// fraction of every stage, so it mostly reads what it wrote. A thread that needs an unfinished task
// runs that task, or another one of its stage, unless all have started. So a slow or absent thread
// only delays the tasks that it has started, and any number of threads completes the graph.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

namespace nopad {

class TaskGraph {
 public:
  /// The tasks [first, end), numbered in the order in which they were added.
  struct TaskRange {
    int64_t first, end;
  };

  /// Starts a stage whose tasks also depend on all tasks of the first `completed_stage_count`
  /// stages.
  void add_stage(int64_t completed_stage_count);
  /// Adds a task to the last stage.
  void add_task(c10::ArrayRef<TaskRange> dependencies);

  int64_t size() const { return std::ssize(tasks_); }

  /// Calls `run_task(task, thread)` once for each task, where `thread` < `get_thread_count()` can
  /// index scratch memory. If a call throws, this skips the remaining tasks and rethrows.
  void run(c10::function_ref<void(int64_t, int)> run_task) const;

 private:
  class Run;
  class Worker;

  struct Stage {
    TaskRange tasks;
    int64_t barrier;  // All tasks below this index must finish before the stage starts.
  };
  struct Task {
    int64_t stage;
    size_t first_dependency, end_dependency;  // indices into `dependencies_`
  };

  std::vector<Stage> stages_;
  std::vector<Task> tasks_;
  std::vector<TaskRange> dependencies_;
};

}  // namespace nopad
