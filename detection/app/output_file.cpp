#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdio>
#include <format>
#include <random>
#include <utility>

#include <nopad/detection/app/output_file.h>
#include <nopad/detection/errors.h>

namespace nopad::app {
namespace {

/// Returns N if `path` is /proc/self/fd/N.
std::optional<int> parse_descriptor_path(const fs::path& path) {
  std::error_code error;
  if (!fs::equivalent(path.parent_path(), "/proc/self/fd", error)) return std::nullopt;
  const std::string name = path.filename().string();
  int descriptor = -1;
  std::from_chars(name.data(), name.data() + name.size(), descriptor);
  return descriptor;
}

/// Resolves symbolic links, even dangling ones, but not those in /proc/self/fd.
fs::path resolve_links(const fs::path& start) {
  constexpr int kMaxLinks = 40;
  fs::path path = fs::absolute(start);
  for (int count = 0; !parse_descriptor_path(path) && fs::is_symlink(path); ++count) {
    if (count == kMaxLinks) throw fs::filesystem_error("", start, {ELOOP, std::generic_category()});
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

/// Returns N if `path` resolves to /proc/self/fd/N, or if stdout or stderr (N) is redirected to it.
std::optional<int> find_open_descriptor(const fs::path& path) {
  if (const auto descriptor = parse_descriptor_path(resolve_links(path))) return descriptor;
  for (const int descriptor : {STDOUT_FILENO, STDERR_FILENO}) {
    std::error_code error;
    if (fs::is_regular_file(path, error) &&
        fs::equivalent(path, std::format("/proc/self/fd/{}", descriptor), error)) {
      return descriptor;
    }
  }
  return std::nullopt;
}

/// The name has a random component, because processes in different containers can share a pid.
fs::path make_temp_path(const fs::path& target) {
  constexpr size_t kMaxStemLength = 200;
  const std::string stem = target.filename().string().substr(0, kMaxStemLength);
  return target.parent_path() /
         std::format("{}.{}-{}.partial", stem, getpid(), std::random_device()());
}

/// Returns false on failure, with errno set to EEXIST if `target` exists.
bool rename_without_replacing(const char* source, const char* target) {
  if (renameat2(AT_FDCWD, source, AT_FDCWD, target, RENAME_NOREPLACE) == 0) return true;
  // NFS lacks RENAME_NOREPLACE, and some FUSE file systems lack hard links too.
  if (errno != EEXIST && link(source, target) == 0) return unlink(source) == 0;
  if (errno == EEXIST) return false;
  const int placeholder = open(target, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  return placeholder >= 0 && close(placeholder) == 0 && rename(source, target) == 0;
}

}  // namespace

fs::path resolve_output_path(const fs::path& path) { return path == "-" ? "/dev/stdout" : path; }

bool is_standard_output(const fs::path& path) {
  return find_open_descriptor(path) == STDOUT_FILENO;
}

bool is_special_file(const fs::path& path) {
  return find_open_descriptor(path) || fs::is_other(path);
}

OutputFile::OutputFile(fs::path path) : path_(std::move(path)) {
  if (const auto descriptor = find_open_descriptor(path_)) {
    // Reopening the file would lose its offset and its O_APPEND flag.
    descriptor_ = fcntl(*descriptor, F_DUPFD_CLOEXEC, 0);
    check_system_call(descriptor_ >= 0);
    return;
  }
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
    check_system_call(descriptor_ >= 0);
    return;
  }
  check_system_call(exists ? access(path_.c_str(), W_OK) == 0 : errno == ENOENT);
  resolved_path_ = resolve_links(path_);
  temp_path_ = make_temp_path(resolved_path_);
  descriptor_ = open(temp_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  check_system_call(descriptor_ >= 0);
  if (exists) fchmod(descriptor_, status.st_mode & 0777);
}

void OutputFile::discard() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  if (!temp_path_.empty()) unlink(std::exchange(temp_path_, {}).c_str());
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    check_system_call(count >= 0 || errno == EINTR);
    if (count > 0) bytes.remove_prefix(count);
  }
}

void OutputFile::rename_to_target() {
  check_system_call(temp_path_.empty() || rename(temp_path_.c_str(), resolved_path_.c_str()) == 0);
  temp_path_.clear();
}

bool OutputFile::rename_if_absent() {
  if (!temp_path_.empty()) {
    // Some file systems report a failed write only when a descriptor is closed.
    check_system_call(close(dup(descriptor_)) == 0);
    if (!rename_without_replacing(temp_path_.c_str(), resolved_path_.c_str())) {
      check_system_call(errno == EEXIST);
      return false;
    }
  }
  temp_path_.clear();
  return true;
}

void OutputFile::commit() {
  check_system_call(close(std::exchange(descriptor_, -1)) == 0);
  rename_to_target();
}

std::optional<fs::path> OutputFile::keep_temp_file() {
  return temp_path_.empty() ? std::nullopt : std::optional(std::exchange(temp_path_, {}));
}

std::optional<int> OutputFile::temp_file_descriptor() const {
  return temp_path_.empty() ? std::nullopt : std::optional(descriptor_);
}

void OutputFile::check_system_call(bool succeeded) const {
  if (!succeeded) throw fs::filesystem_error("", path_, {errno, std::generic_category()});
}

void write_atomic(const fs::path& path, std::string_view bytes) {
  try {
    fs::create_directories(fs::absolute(path).parent_path());
    OutputFile file(path);
    file.write(bytes);
    file.commit();
  } catch (const fs::filesystem_error& error) {
    C10_THROW_ERROR(ValueError, detection::get_error_message(error));
  }
}

bool create_file(const fs::path& path, std::string_view bytes, bool is_durable) {
  try {
    if (fs::exists(fs::symlink_status(path))) return false;
    fs::create_directories(fs::absolute(path).parent_path());
    OutputFile file(path);
    file.write(bytes);
    if (const auto descriptor = file.temp_file_descriptor(); descriptor && is_durable)
      fsync(*descriptor);
    return file.rename_if_absent();
  } catch (const fs::filesystem_error& error) {
    C10_THROW_ERROR(ValueError, detection::get_error_message(error));
  }
}

}  // namespace nopad::app
