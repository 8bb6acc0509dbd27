// Tasks share plain, non-atomic data, so that ThreadSanitizer reports any missing synchronization.
#include <ATen/Parallel.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <random>
#include <stdexcept>
#include <thread>

#include <nopad/detection/graph/executor/memory_plan.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/task_graph.h>

namespace nopad {
namespace {

/// The bounds are inclusive.
int64_t draw_integer(std::mt19937& engine, int64_t min, int64_t max) {
  return min + engine() % (max - min + 1);
}

/// Returns whether `condition` became true before a timeout.
bool wait_until(c10::function_ref<bool()> condition) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(100us);
  }
  return true;
}

struct RandomTaskGraph {
  explicit RandomTaskGraph(int seed) {
    std::mt19937 engine(seed);
    std::vector<int64_t> stage_offsets{0};
    const int64_t stage_count = draw_integer(engine, 1, 24);
    for (int64_t stage = 0; stage < stage_count; ++stage) {
      const int64_t completed_count =
          draw_integer(engine, 0, 3) == 0 ? draw_integer(engine, 0, stage) : 0;
      graph.add_stage(completed_count);
      const int64_t earlier_count = stage_offsets.back();
      for (int64_t count = draw_integer(engine, 1, 12); count > 0; --count) {
        std::vector<TaskGraph::TaskRange> ranges(stage == 0 ? 0 : draw_integer(engine, 0, 3));
        for (TaskGraph::TaskRange& range : ranges) {
          const int64_t max_distance = draw_integer(engine, 0, 3) == 0 ? earlier_count : 12;
          range.first = std::max<int64_t>(earlier_count - draw_integer(engine, 1, max_distance), 0);
          range.end = std::min(range.first + draw_integer(engine, 0, 4), earlier_count);
        }
        graph.add_task(ranges);
        ranges.push_back({0, stage_offsets[completed_count]});
        prerequisites.push_back(std::move(ranges));
      }
      stage_offsets.push_back(graph.size());
    }
  }

  /// Returns whether all dependencies of `task`, and all tasks before its barrier, have run once.
  bool is_ready(int64_t task, const std::vector<int>& run_counts) const {
    for (const auto [first, end] : prerequisites[task]) {
      for (int64_t other = first; other < end; ++other) {
        if (run_counts[other] != 1) return false;
      }
    }
    return true;
  }

  /// Runs all tasks, and checks their order. Each one calls `work(task)` before it counts as done.
  void run_and_check(c10::function_ref<void(int64_t)> work) const {
    std::vector<int> run_counts(graph.size());
    std::vector<int64_t> scratch(get_thread_count());
    graph.run([&](int64_t task, int thread) {
      EXPECT_TRUE(is_ready(task, run_counts)) << "task " << task;
      scratch.at(thread) = task;
      work(task);
      EXPECT_EQ(scratch[thread], task) << "two tasks overlap with the thread index " << thread;
      ++run_counts[task];
    });
    EXPECT_EQ(run_counts, std::vector(graph.size(), 1));
  }

  TaskGraph graph;
  std::vector<std::vector<TaskGraph::TaskRange>> prerequisites;  // for each task
};

/// Lets other threads run during some tasks, even if there is only one core.
void yield_in_some_tasks(int64_t task) {
  if (task % 3 == 0) std::this_thread::yield();
}

/// Sleeps for longer than a waiting thread spins.
void sleep_in_some_tasks(int64_t task) {
  if (task % 16 == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

/// The parameter is the thread count, or 0 for more threads than cores.
class TaskGraphTest : public testing::TestWithParam<int> {
 protected:
  void SetUp() override { ASSERT_EQ(get_thread_count(), thread_count_); }

  int thread_count_ = GetParam() > 0 ? GetParam()
                                     : static_cast<int>(std::thread::hardware_concurrency()) + 9;
  ThreadCountScope scope_{thread_count_};
};

TEST_P(TaskGraphTest, RunsEachTaskOnceAfterItsDependenciesAndBarrier) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    RandomTaskGraph(seed).run_and_check(seed % 4 == 0 ? sleep_in_some_tasks : yield_in_some_tasks);
  }
}

TEST_P(TaskGraphTest, AcceptsEmptyGraphAndEmptyStages) {
  TaskGraph graph;
  graph.run([](int64_t task, int /*thread*/) { ADD_FAILURE() << "task " << task; });
  for (int stage = 0; stage < 5; ++stage) {
    graph.add_stage(stage);
    if (stage % 2 == 1) graph.add_task({});
  }
  std::vector<int64_t> order;
  graph.run([&](int64_t task, int /*thread*/) { order.push_back(task); });
  EXPECT_EQ(order, (std::vector<int64_t>{0, 1}));
}

TEST_P(TaskGraphTest, ConcurrentRunsInsideParallelRegionComplete) {
  for (int seed = 0; seed < 4; ++seed) {
    const RandomTaskGraph tasks(seed);
    parallel_tasks(4, [&](int64_t /*index*/, int /*thread*/) {
      EXPECT_EQ(at::in_parallel_region(), thread_count_ > 1);
      tasks.run_and_check(yield_in_some_tasks);
    });
  }
}

TEST_P(TaskGraphTest, RethrowsExceptionAndSkipsDependentTasks) {
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    const RandomTaskGraph tasks(seed);
    // With odd seeds, several tasks throw.
    const int64_t first_failing_task = tasks.graph.size() * seed / 10;
    std::vector<int> run_counts(tasks.graph.size());
    const auto run_task = [&](int64_t task, int /*thread*/) {
      EXPECT_TRUE(tasks.is_ready(task, run_counts)) << "task " << task;
      sleep_in_some_tasks(task);
      if (task == first_failing_task || (seed % 2 == 1 && task > first_failing_task))
        throw std::domain_error("the task failed");
      ++run_counts[task];
    };
    EXPECT_THROW(tasks.graph.run(run_task), std::domain_error);
    tasks.run_and_check(yield_in_some_tasks);
  }
}

TEST_P(TaskGraphTest, SlowTaskDelaysOnlyItsDependents) {
  if (thread_count_ == 1) GTEST_SKIP() << "needs a second thread";
  const int64_t task_count = int64_t{4} * thread_count_;
  TaskGraph graph;
  graph.add_stage(0);
  for (int64_t task = 0; task < task_count; ++task) graph.add_task({});
  graph.add_stage(1);
  graph.add_task({});
  for (const int64_t slow_task : {int64_t{0}, task_count / 2, task_count - 1}) {
    std::atomic<int64_t> done_count = 0;
    graph.run([&](int64_t task, int /*thread*/) {
      if (task == slow_task) {
        EXPECT_TRUE(wait_until([&] { return done_count == task_count - 1; })) << "task " << task;
      } else if (task == task_count) {
        EXPECT_EQ(done_count, task_count);
      }
      ++done_count;
    });
    EXPECT_EQ(done_count, task_count + 1);
  }
}

INSTANTIATE_TEST_SUITE_P(ThreadCounts, TaskGraphTest, testing::Values(1, 2, 3, 0));

std::vector<detection::MemoryRequest> draw_memory_requests(std::mt19937& engine,
                                                           int64_t stage_count) {
  std::vector<detection::MemoryRequest> requests(draw_integer(engine, 0, 24));
  for (auto& [bytes, first_stage, last_stage, idle_stages] : requests) {
    bytes = draw_integer(engine, 0, 1) == 0
                ? draw_integer(engine, 1, 3000)
                : draw_integer(engine, 0, 6) * detection::kBufferAlignment;
    first_stage = draw_integer(engine, 0, stage_count - 1);
    last_stage = std::min(first_stage + draw_integer(engine, 0, 4), stage_count);
    idle_stages = draw_integer(engine, 0, 1);
  }
  return requests;
}

TEST(MemoryPlanTest, SharesMemoryOnlyAfterEarlierUsersHaveCompleted) {
  int64_t reuse_count = 0;
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 engine(seed);
    const int64_t stage_count = draw_integer(engine, 1, 16);
    const auto requests = draw_memory_requests(engine, stage_count);
    const detection::MemoryPlan plan(requests, stage_count);
    ASSERT_EQ(plan.offsets.size(), requests.size());
    ASSERT_EQ(std::ssize(plan.completed_stage_counts), stage_count);
    for (int64_t stage = 0; stage < stage_count; ++stage)
      ASSERT_LE(plan.completed_stage_counts[stage], stage) << "a stage must not wait for itself";
    ASSERT_LE(plan.output_bytes, plan.total_bytes);
    const auto get_end = [&](size_t index) { return plan.offsets[index] + requests[index].bytes; };
    for (size_t i = 0; i < requests.size(); ++i) {
      const detection::MemoryRequest& earlier = requests[i];
      ASSERT_GE(plan.offsets[i], 0);
      ASSERT_EQ(plan.offsets[i] % detection::kBufferAlignment, 0);
      const bool is_output = earlier.last_stage == stage_count;
      ASSERT_LE(get_end(i), is_output ? plan.output_bytes : plan.total_bytes);
      for (size_t j = 0; j < requests.size(); ++j) {
        const detection::MemoryRequest& later = requests[j];
        const bool overlaps =
            std::max(plan.offsets[i], plan.offsets[j]) < std::min(get_end(i), get_end(j));
        if (i == j || !overlaps || later.first_stage < earlier.first_stage) continue;
        ++reuse_count;
        ASSERT_LT(earlier.last_stage + earlier.idle_stages, later.first_stage) << i << ", " << j;
        ASSERT_GT(plan.completed_stage_counts[later.first_stage], earlier.last_stage)
            << i << ", " << j;
      }
    }
  }
  EXPECT_GT(reuse_count, 1000);
}

TEST(MemoryPlanTest, OutputReusesFirstBufferAfterItsReaderHasCompleted) {
  constexpr int64_t kBytes = 4 * detection::kBufferAlignment;
  const detection::MemoryPlan plan({{kBytes, 0, 1}, {kBytes, 1, 2}, {kBytes, 2, 3}},
                                   /*stage_count=*/3);
  EXPECT_EQ(plan.offsets, (std::vector<int64_t>{0, kBytes, 0}));
  EXPECT_EQ(plan.total_bytes, 2 * kBytes);
  EXPECT_EQ(plan.output_bytes, kBytes);
  EXPECT_EQ(plan.completed_stage_counts, (std::vector<int64_t>{0, 0, 2}));
}

}  // namespace
}  // namespace nopad
