#pragma once

#include <filesystem>
#include <optional>

namespace nopad {

/// Returns the smallest CPU quota of this process's cgroups, rounded up to a CPU count. Docker's
/// `--cpus` and Kubernetes' limits set such a quota. `root` is the parent of `proc` and `sys`.
std::optional<int> read_cpu_quota(const std::filesystem::path& root = "/");

/// Returns the number of CPUs that the process's affinity mask and quota allow.
int available_cpu_count();

/// Returns torch's thread count, capped at `available_cpu_count()` unless OMP_NUM_THREADS is set.
int default_thread_count();

}  // namespace nopad
