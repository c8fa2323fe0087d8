// The module has a C++ runtime of its own and exports nothing of it, so all its objects pass through the
// operators here, and nobody else's do.

#include "python/native/small_objects.hpp"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <new>

namespace ckptd::python {
namespace {

constexpr std::size_t kGrainBytes = __STDCPP_DEFAULT_NEW_ALIGNMENT__;
constexpr std::size_t kSmallBytes = 256;
constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kPages = 16384;  // for some 200,000 tensors. Only those that are used take memory.

alignas(kPageBytes) std::array<std::byte, kPages * kPageBytes> region;
std::array<std::atomic<std::uint32_t>, kPages> objects_in_page;
std::atomic<bool> is_region_taken;

thread_local bool owns_region = false;
std::size_t next_offset = 0;  // the owner's

void* place(std::size_t size_bytes) {
  size_bytes = (size_bytes + kGrainBytes - 1) / kGrainBytes * kGrainBytes;
  std::size_t page = next_offset == 0 ? 0 : (next_offset - 1) / kPageBytes;
  if (next_offset == 0 || next_offset + size_bytes > (page + 1) * kPageBytes) {
    while (page < kPages && objects_in_page[page].load(std::memory_order_acquire) != 0) ++page;
    next_offset = page * kPageBytes;
    if (page == kPages) return nullptr;
  }
  objects_in_page[page].fetch_add(1, std::memory_order_relaxed);
  next_offset += size_bytes;
  return &region[next_offset - size_bytes];
}

void* allocate(std::size_t size_bytes) {
  size_bytes += size_bytes == 0 ? 1 : 0;
  void* object = size_bytes <= kSmallBytes && owns_region ? place(size_bytes) : nullptr;
  if (object == nullptr) object = std::malloc(size_bytes);
  if (object == nullptr) throw std::bad_alloc();
  return object;
}

void deallocate(void* object) {
  const auto offset =
      reinterpret_cast<std::uintptr_t>(object) - reinterpret_cast<std::uintptr_t>(region.data());
  if (offset >= region.size()) return std::free(object);
  objects_in_page[offset / kPageBytes].fetch_sub(1, std::memory_order_release);
}

}  // namespace

SmallObjects::SmallObjects() : is_owner_(!is_region_taken.exchange(true)) {
  if (!is_owner_) return;
  next_offset = 0;
  owns_region = true;
}

SmallObjects::~SmallObjects() {
  if (!is_owner_) return;
  owns_region = false;
  is_region_taken = false;
}

}  // namespace ckptd::python

void* operator new(std::size_t size_bytes) { return ckptd::python::allocate(size_bytes); }
void operator delete(void* object) noexcept { ckptd::python::deallocate(object); }
void operator delete(void* object, std::size_t /*size_bytes*/) noexcept { ckptd::python::deallocate(object); }
