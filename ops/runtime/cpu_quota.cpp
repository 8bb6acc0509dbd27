#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

#include <nopad/ops/runtime/cpu_quota.h>
#include <nopad/ops/runtime/parallel.h>
#include <nopad/ops/runtime/scalar.h>

namespace nopad {
namespace {

/// Returns the CPU count that a cgroup `directory` allows, or nullopt if unlimited ("max" or -1).
std::optional<int> read_cgroup_quota(const std::filesystem::path& directory) {
  int64_t quota = 0, period = 0;
  if (std::ifstream cpu_max(directory / "cpu.max"); cpu_max) {
    cpu_max >> quota >> period;
  } else {
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<int64_t>(ceil_div(quota, period), INT32_MAX));
}

}  // namespace

std::optional<int> read_cpu_quota(const std::filesystem::path& root) {
  std::optional<int> min_quota;
  std::ifstream cgroups(root / "proc/self/cgroup");
  for (std::string id, controllers, cgroup_path; std::getline(cgroups, id, ':') &&
                                                 std::getline(cgroups, controllers, ':') &&
                                                 std::getline(cgroups, cgroup_path);) {
    const bool is_cgroup_v2 = controllers.empty();
    if (!is_cgroup_v2 && !(',' + controllers + ',').contains(",cpu,")) continue;
    // Ancestor quotas apply too. In a container, the mount point itself is the process's cgroup.
    std::filesystem::path directory = root / (is_cgroup_v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (const std::filesystem::path& component : std::filesystem::path(cgroup_path)) {
      if (const auto quota = read_cgroup_quota(directory /= component.relative_path()))
        min_quota = std::min(*quota, min_quota.value_or(*quota));
    }
  }
  return min_quota;
}

int available_cpu_count() {
  static const int quota = read_cpu_quota().value_or(INT32_MAX);
  return std::min(quota, omp_get_num_procs());
}

int default_thread_count() {
  static const bool has_user_thread_count = [] {
    const char* env_value = std::getenv("OMP_NUM_THREADS");
    return env_value != nullptr && *env_value != 0;
  }();
  static const int64_t online_count = sysconf(_SC_NPROCESSORS_ONLN);
  const int available_count = available_cpu_count();
  if (has_user_thread_count || available_count >= online_count) return get_thread_count();
  return std::min(get_thread_count(), available_count);
}

}  // namespace nopad
