#include "runner.h"

#include <c10/util/Exception.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include <nopad/ops/runtime/device.h>

#include "tensor_core.h"

namespace nopad {

Backend select_backend(c10::Device /*device*/) {
  return host::runner_options().use_cuda ? Backend::kCuda : Backend::kBaseline;
}

namespace host {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = size_t{128} << 10;

// Fibers switch with setjmp and longjmp, because swapcontext's system call would dominate the run
// time. setcontext is used only to start each fiber.
using JumpBuffer = std::array<void*, 5>;

[[gnu::noinline, noreturn]] void jump(JumpBuffer& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noinline]] void switch_fiber(JumpBuffer& from, JumpBuffer& to) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

enum class SyncPoint : uint8_t { kWarp, kBlock, kExit };

/// One emulated CUDA thread, with a separate stack.
struct Fiber {
  std::vector<char> stack = std::vector<char>(kStackBytes);
  JumpBuffer resume_point{};
  bool is_started = false;
  SyncPoint sync_point = SyncPoint::kExit;
  int line = 0;  // The source line of the barrier or warp intrinsic at which the thread waits.
  uint64_t shuffle_value = 0;
};

struct GridState {
  std::array<Fiber, kMaxThreads> fibers;
  JumpBuffer scheduler{};
  BuiltinVariables builtin_variables;
  c10::function_ref<void()> kernel;
  std::array<uint64_t, kWarpSize> shuffle_values{};
  std::vector<int> barrier_lines;
  std::vector<uint8_t> shared_memory;
  std::minstd_rand generator{1};  // NOLINT(bugprone-random-generator-seed): reproducible
};

GridState& state() {
  static const auto instance = std::make_unique<GridState>();
  return *instance;
}

void yield_to_scheduler(SyncPoint sync_point, int line) {
  Fiber& fiber = state().fibers[state().builtin_variables.thread_idx.x];
  fiber.sync_point = sync_point;
  fiber.line = line;
  switch_fiber(fiber.resume_point, state().scheduler);
}

void fiber_main() {
  for (;;) {
    state().kernel();
    yield_to_scheduler(SyncPoint::kExit, 0);
  }
}

[[gnu::noinline]] void start_fiber(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  fiber.is_started = true;
  setcontext(&context);
}

[[gnu::noinline]] void run_until_sync(unsigned thread) {
  state().builtin_variables.thread_idx.x = thread;
  Fiber& fiber = state().fibers[thread];
  if (fiber.is_started) {
    switch_fiber(state().scheduler, fiber.resume_point);
  } else if (__builtin_setjmp(state().scheduler.data()) == 0) {
    start_fiber(fiber);
  }
}

std::vector<unsigned> make_schedule(unsigned count) {
  std::vector<unsigned> order(count);
  std::ranges::iota(order, 0);
  if (runner_options().order == ScheduleOrder::kDescending) std::ranges::reverse(order);
  if (runner_options().order == ScheduleOrder::kShuffled)
    std::ranges::shuffle(order, state().generator);
  return order;
}

/// Returns the sync point of threads [first, first + count). Throws if their sync points differ.
SyncPoint get_common_sync_point(unsigned first, unsigned count) {
  const auto fibers = std::span(state().fibers).subspan(first, count);
  for (const Fiber& fiber : fibers) {
    if (fiber.sync_point == fibers[0].sync_point && fiber.line == fibers[0].line) continue;
    for (Fiber& aborted : state().fibers) aborted.is_started = false;
    TORCH_CHECK(false, "deadlock: threads wait at different barriers, at lines ", fibers[0].line,
                " and ", fiber.line, " (0 is the kernel's end)");
  }
  return fibers[0].sync_point;
}

void run_warp(unsigned first) {
  const std::vector<unsigned> lanes = make_schedule(kWarpSize);
  for (;;) {
    for (const unsigned lane : lanes) run_until_sync(first + lane);
    if (get_common_sync_point(first, kWarpSize) != SyncPoint::kWarp) return;
    for (const unsigned lane : lanes)
      state().shuffle_values[lane] = state().fibers[first + lane].shuffle_value;
  }
}

}  // namespace

RunnerOptions& runner_options() {
  static RunnerOptions instance;
  return instance;
}

int64_t& launch_count() {
  static int64_t count = 0;
  return count;
}

void run_grid(const LaunchConfig& config, c10::function_ref<void()> kernel) {
  const unsigned block_count = config.block_count, thread_count = config.thread_count;
  static std::mutex launch_mutex;
  const std::scoped_lock lock(launch_mutex);
  TORCH_CHECK(block_count > 0 && thread_count > 0 && thread_count <= kMaxThreads &&
                  thread_count % kWarpSize == 0,
              "invalid launch of ", block_count, " blocks of ", thread_count, " threads");
  ++launch_count();
  state().kernel = kernel;
  state().barrier_lines.clear();
  state().builtin_variables.grid_dim.x = std::min(block_count, runner_options().max_blocks);
  for (const unsigned block : make_schedule(state().builtin_variables.grid_dim.x)) {
    state().builtin_variables.block_idx.x = block;
    state().shared_memory = std::vector<uint8_t>(config.shared_bytes, 0xFF);
    discard_async_copies();
    do {
      for (const unsigned warp : make_schedule(thread_count / kWarpSize))
        run_warp(warp * kWarpSize);
    } while (get_common_sync_point(0, thread_count) != SyncPoint::kExit);
  }
}

const BuiltinVariables& builtin_variables() { return state().builtin_variables; }

void* get_dynamic_shared_memory() { return state().shared_memory.data(); }

void sync_block(int line) {
  std::vector<int>& lines = state().barrier_lines;
  const auto barrier_index = std::ranges::find(lines, line) - lines.begin();
  if (barrier_index == std::ssize(lines)) lines.push_back(line);
  if (barrier_index != runner_options().skipped_barrier)
    yield_to_scheduler(SyncPoint::kBlock, line);
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, int line) {
  if (mask != 0xFFFFFFFF) std::abort();  // Partial warp masks are not emulated.
  state().fibers[state().builtin_variables.thread_idx.x].shuffle_value = value;
  yield_to_scheduler(SyncPoint::kWarp, line);
  return state().shuffle_values.data();
}

}  // namespace host
}  // namespace nopad

// tests/support/gpu_costs.py calls this through ctypes.
extern "C" int64_t nopad_host_launch_count() { return nopad::host::launch_count(); }
