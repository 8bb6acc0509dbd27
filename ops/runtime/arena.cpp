#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <map>
#include <mutex>

#include <nopad/ops/runtime/arena.h>
#include <nopad/ops/runtime/memory.h>

namespace nopad {
namespace {

int64_t round_up_bytes(int64_t bytes) {
  return (bytes + kArenaGranularity - 1) / kArenaGranularity * kArenaGranularity;
}

/// All arenas share this mutex. The `fork` handlers hold it, so that no child inherits it locked.
std::mutex arena_mutex;
thread_local std::weak_ptr<Arena::Mapping> current_mapping;
thread_local std::byte* thread_reservation_start = nullptr;

}  // namespace

/// An arena's address range. Callers of its methods must hold `arena_mutex`.
struct Arena::Mapping {
  Mapping(void* base, int64_t size) : base(static_cast<std::byte*>(base)), end(this->base + size) {}
  ~Mapping() { munmap(base, end - base); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  using Ranges = std::map<std::byte*, std::byte*>;  // start -> end

  /// Returns the lowest address >= `free_start` at which `bytes` bytes overlap no `occupied` range.
  static std::byte* find_free_range(const Ranges& occupied, std::byte* free_start, int64_t bytes,
                                    const std::byte* ignored_start = nullptr) {
    for (const auto& [start, range_end] : occupied) {
      if (start - free_start >= bytes) break;
      if (start != ignored_start) free_start = std::max(free_start, range_end);
    }
    return free_start;
  }

  /// Allocates the first free range that overlaps no allocation and no other thread's reservation.
  std::byte* allocate(int64_t bytes) {
    std::byte* free_start =
        reservations.contains(thread_reservation_start) ? thread_reservation_start : base;
    for (std::byte* candidate = nullptr; free_start != candidate;) {
      candidate = find_free_range(reservations, free_start, bytes, thread_reservation_start);
      free_start = find_free_range(allocations, candidate, bytes);
    }
    if (bytes > end - free_start) return nullptr;
    allocations[free_start] = free_start + bytes;
    return free_start;
  }

  void release(std::byte* start) {
    if (is_orphaned) madvise(start, allocations[start] - start, MADV_DONTNEED);
    allocations.erase(start);
  }

  void release_unused_pages() {
    std::byte* free_start = base;
    for (const auto& [start, range_end] : allocations) {
      madvise(free_start, start - free_start, MADV_DONTNEED);
      free_start = range_end;
    }
    madvise(free_start, end - free_start, MADV_DONTNEED);
  }

  std::byte *base, *end;
  Ranges allocations;
  /// The ranges that `shrink_block` reserved, each for one thread until its Scope ends. Otherwise
  /// another thread's small tensor could split the range, so that a large one no longer fits.
  Ranges reservations;
  bool is_orphaned = false;  // True after ~Arena, while tensors keep the mapping alive.
};

namespace {

/// Releases unused pages before `fork`. Otherwise DataLoader workers would keep a copy-on-write
/// duplicate of every page that training writes again.
void prepare_arena_for_fork() {
  arena_mutex.lock();
  if (const auto mapping = current_mapping.lock()) mapping->release_unused_pages();
}

[[maybe_unused]] const int kArenaForkHandlers = pthread_atfork(
    prepare_arena_for_fork, [] { arena_mutex.unlock(); },
    [] {
      current_mapping.reset();
      arena_mutex.unlock();
    });

}  // namespace

Arena::Arena(int64_t capacity_bytes) {
  // Under a tight memory limit, `mmap` might succeed and leave too little memory for the weights.
  constexpr rlim_t kMinLimitToCapacityRatio = 8;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) == 0 &&
        limit.rlim_cur < kMinLimitToCapacityRatio * capacity_bytes)
      return;
  }
  void* base = mmap(nullptr, capacity_bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return;
  advise_huge_pages(base, capacity_bytes);
  mapping_ = std::make_shared<Mapping>(base, capacity_bytes);
}

Arena::~Arena() {
  if (!mapping_) return;
  const std::scoped_lock lock(arena_mutex);
  mapping_->is_orphaned = true;
  mapping_->release_unused_pages();
}

void Arena::bind_to_current_thread() const { current_mapping = mapping_; }

Arena::Scope::Scope(const Arena& arena)
    : previous_(std::exchange(current_mapping, arena.mapping_)) {
  if (const auto previous = previous_.lock()) {
    const std::scoped_lock lock(arena_mutex);
    previous->release_unused_pages();
  }
}

Arena::Scope::~Scope() {
  const std::shared_ptr<Mapping> mapping = std::exchange(current_mapping, previous_).lock();
  const std::scoped_lock lock(arena_mutex);
  if (mapping) mapping->reservations.erase(thread_reservation_start);
  thread_reservation_start = nullptr;
}

bool Arena::is_bound() { return !current_mapping.expired(); }

at::Tensor Arena::try_allocate(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  const std::shared_ptr<Mapping> mapping = current_mapping.lock();
  const auto sizes = c10::asIntArrayRefSlowOpt(shape);
  if (!mapping || !options.device().is_cpu() || !sizes) return {};
  const auto bytes =
      c10::multiply_integers(*sizes) * static_cast<int64_t>(options.dtype().itemsize());
  if (bytes < kArenaGranularity) return {};
  std::byte* start = [&] {
    const std::scoped_lock lock(arena_mutex);
    return mapping->is_orphaned ? nullptr : mapping->allocate(round_up_bytes(bytes));
  }();
  if (start == nullptr) return {};
  const auto release = [mapping, start](void*) {
    const std::scoped_lock lock(arena_mutex);
    mapping->release(start);
  };
  return at::for_blob(start, *sizes)
      .deleter(release)
      .options(options)
      .resizeable_storage()
      .allocator(c10::GetCPUAllocator())
      .make_tensor();
}

void Arena::shrink_block(const at::Tensor& tensor, int64_t bytes) {
  auto* start = static_cast<std::byte*>(tensor.data_ptr());
  const std::scoped_lock lock(arena_mutex);
  const std::shared_ptr<Mapping> mapping = current_mapping.lock();
  if (thread_reservation_start == nullptr) {
    thread_reservation_start = start;
    mapping->reservations[start] = mapping->allocations.at(start);
  }
  mapping->allocations.at(start) = start + round_up_bytes(std::max<int64_t>(bytes, 1));
}

}  // namespace nopad
