#include <ATen/Version.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/alignment.h>

#include <cstring>
#include <map>
#include <mutex>

#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/device.h>
#include <nopad/ops/runtime/memory.h>
#include <nopad/ops/runtime/task_kernel.h>

namespace nopad {
namespace {

constexpr size_t kMaxCacheEntryBytes = 1 << 18, kMaxCacheBytes = 1 << 24;

struct UploadCache {
  std::mutex mutex;
  // The key includes the stream, because an upload is ordered only before later work on its stream.
  std::map<std::tuple<c10::DeviceIndex, void*, std::string>, at::Tensor> entries;
  size_t bytes = 0;
};

/// Copies `host_bytes`, a small host array such as offsets, to a CUDA `device` on the current
/// stream. Copies are cached by content, because all layers on one batch upload the same few
/// arrays.
at::Tensor upload_cached(std::string_view host_bytes, c10::Device device) {
  const auto upload = [&] {
    return copy_to_device(
        at::from_blob(const_cast<char*>(host_bytes.data()), {std::ssize(host_bytes)}, at::kByte),
        device);
  };
  if (host_bytes.size() > kMaxCacheEntryBytes || is_capturing_graph(device)) return upload();
  // The cache is leaked on purpose: at exit, the CUDA runtime may be destroyed before it.
  static UploadCache& cache = *new UploadCache;
  std::tuple key(device.index(), get_current_stream(device), std::string(host_bytes));
  const std::scoped_lock lock(cache.mutex);
  if (const auto entry = cache.entries.find(key); entry != cache.entries.end())
    return entry->second;
  if (cache.bytes > kMaxCacheBytes) {
    cache.entries.clear();
    cache.bytes = 0;
  }
  constexpr size_t kMinAllocationBytes = 512;
  cache.bytes += host_bytes.size() + kMinAllocationBytes;
  return cache.entries.emplace(std::move(key), upload()).first->second;
}

}  // namespace

struct Workspace::State {
  explicit State(c10::Device device) : guard(device), device(device) {}

  void* retain(at::Tensor buffer) { return buffers.emplace_back(std::move(buffer)).data_ptr(); }

  c10::DeviceGuard guard;
  c10::Device device;
  c10::SmallVector<at::Tensor, 4> buffers;
  c10::SmallVector<std::unique_ptr<std::byte[]>, 16> small_buffers;
};

Workspace::Workspace(c10::Device device)
    : state_(std::make_unique<State>(device)), backend_(select_backend(device)) {}

Workspace::~Workspace() = default;

void* Workspace::stream() const { return get_current_stream(state_->device); }

void* Workspace::allocate_bytes(int64_t bytes) {
#ifndef __SANITIZE_ADDRESS__  // AddressSanitizer would miss an overrun into the alignment padding.
  // Creating tensors or calling an aligned allocator would dominate the time of a small layer.
  if (state_->device.is_cpu() && bytes < kArenaGranularity) {
    size_t capacity = bytes + c10::gAlignment;
    void* start = state_->small_buffers.emplace_back(new std::byte[capacity]).get();
    return std::align(c10::gAlignment, bytes, start, capacity);
  }
#endif
  return state_->retain(allocate_output({bytes}, at::dtype(at::kByte).device(state_->device)));
}

const void* Workspace::upload_bytes(const void* host_bytes, size_t bytes) {
  if (bytes == 0) return nullptr;
  if (backend_ != Backend::kCuda) return std::memcpy(allocate_bytes(bytes), host_bytes, bytes);
  return state_->retain(
      upload_cached({static_cast<const char*>(host_bytes), bytes}, state_->device));
}

c10::Device Workspace::get_device() const { return state_->device; }

Backend get_cpu_backend() { return select_backend(c10::kCPU); }

void throw_missing_kernel(c10::Device device) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      select_backend(device) == Backend::kCuda, "nopad was built without kernels for ",
      at::get_cpu_capability(),
      ": build it again with `make build`, or add that name to NOPAD_INSTRUCTION_SETS");
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("nopad was built without kernels for device ", device,
                           "; for CUDA, build it again with an nvcc on the PATH whose major "
                           "version is that of torch's CUDA"));
}

}  // namespace nopad
