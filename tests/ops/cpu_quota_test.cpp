#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <thread>

#include <nopad/ops/runtime/cpu_quota.h>
#include <nopad/ops/runtime/parallel.h>

namespace nopad {
namespace {

/// Reads the quota from a mock root directory. `cgroups` is the content of /proc/self/cgroup, and
/// `files` maps paths under /sys/fs/cgroup to their contents.
std::optional<int> read_mock_quota(const std::string& cgroups,
                                   const std::map<std::string, std::string>& files) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / ("nopad-cgroup-" + std::to_string(getpid()));
  const auto write_file = [](const fs::path& file, const std::string& text) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << text << '\n';
  };
  write_file(root / "proc/self/cgroup", cgroups);
  for (const auto& [name, text] : files) write_file(root / "sys/fs/cgroup" / name, text);
  const std::optional<int> quota = read_cpu_quota(root);
  fs::remove_all(root);
  return quota;
}

TEST(CpuQuota, FractionalQuotaIsRoundedUp) {
  EXPECT_EQ(read_mock_quota("0::/", {{"cpu.max", "200000 100000"}}), 2);
  EXPECT_EQ(read_mock_quota("0::/", {{"cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(read_mock_quota("0::/", {{"cpu.max", "1000 100000"}}), 1);
}

TEST(CpuQuota, SmallestAncestorQuotaApplies) {
  EXPECT_EQ(read_mock_quota("0::/pods/pod:1/app", {{"pods/cpu.max", "800000 100000"},
                                                   {"pods/pod:1/cpu.max", "300000 100000"},
                                                   {"pods/pod:1/app/cpu.max", "max 100000"},
                                                   {"pods/other/cpu.max", "100000 100000"}}),
            3);
}

TEST(CpuQuota, CgroupV1QuotaIsReadAtMountPoint) {
  EXPECT_EQ(read_mock_quota("5:cpuset:/jobs\n4:cpu,cpuacct:/docker/1f\n0::/",
                            {{"cpu/cpu.cfs_quota_us", "400000"},
                             {"cpu/cpu.cfs_period_us", "100000"},
                             {"cpu/jobs/cpu.cfs_quota_us", "1000"},
                             {"cpu/jobs/cpu.cfs_period_us", "1000"}}),
            4);
}

TEST(CpuQuota, UnlimitedOrMissingQuotaGivesNullopt) {
  EXPECT_EQ(read_mock_quota("0::/", {{"cpu.max", "max 100000"}}), std::nullopt);
  EXPECT_EQ(read_mock_quota("1:cpu:/",
                            {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
  EXPECT_EQ(read_mock_quota("0::/", {}), std::nullopt);
  EXPECT_EQ(read_cpu_quota("/absent"), std::nullopt);
}

TEST(ThreadCount, FirstParallelCallOnNewThreadKeepsScopedCount) {
  const int expected = get_thread_count() + 1;
  std::thread([=] {
    const ThreadCountScope scope(expected);
    parallel_tasks(2, [](int64_t /*task*/, int /*thread*/) {});
    EXPECT_EQ(get_thread_count(), expected);
  }).join();
}

}  // namespace
}  // namespace nopad
