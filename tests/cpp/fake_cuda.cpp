#include "tests/cpp/fake_cuda.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace {

using Address = unsigned long long;
enum Result { kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2, kInvalidContext = 201, kLaunchFailed = 719 };
constexpr int kAttributeDeviceOrdinal = 9;

// A device's primary context is its address.
struct Device {
  std::vector<std::function<void()>> copies;
  std::vector<std::function<void()>> kernels;
};

struct Allocation {
  int device;
  std::vector<std::byte> bytes;
};

std::mutex mutex;
std::array<Device, 2> devices;
std::map<Address, Allocation> allocations;
std::set<void*> pinned;
thread_local std::vector<Device*> contexts;

Allocation* allocation_at(Address address, std::size_t size, std::byte** bytes = nullptr) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  auto& [start, allocation] = *--found;
  if (address + size > start + allocation.bytes.size()) return nullptr;
  if (bytes != nullptr) *bytes = allocation.bytes.data() + (address - start);
  return &allocation;
}

int check_copy(Address address, std::size_t size, std::byte** bytes) {
  const Allocation* allocation = allocation_at(address, size, bytes);
  if (allocation == nullptr) return kInvalidValue;
  if (contexts.empty() || contexts.back() != &devices.at(allocation->device)) return kInvalidContext;
  return fake_cuda::switches().fail_copies ? kLaunchFailed : kSuccess;
}

}  // namespace

namespace fake_cuda {

Switches& switches() {
  static Switches switches;
  return switches;
}

std::byte* allocate(int device, std::span<const std::byte> content) {
  const std::lock_guard lock(mutex);
  void* address = ::mmap(nullptr, content.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[reinterpret_cast<Address>(address)] = {device, {content.begin(), content.end()}};
  return static_cast<std::byte*>(address);
}

std::vector<std::byte> peek(const void* allocation) {
  const std::lock_guard lock(mutex);
  return allocations.at(reinterpret_cast<Address>(allocation)).bytes;
}

void launch_fill(void* allocation, std::byte value) {
  const std::lock_guard lock(mutex);
  Allocation& target = allocations.at(reinterpret_cast<Address>(allocation));
  devices.at(target.device).kernels.emplace_back([&target, value] {
    std::ranges::fill(target.bytes, value);
  });
}

std::size_t pinned_ranges() {
  const std::lock_guard lock(mutex);
  return pinned.size();
}

std::size_t contexts_on_this_thread() { return contexts.size(); }

}  // namespace fake_cuda

extern "C" {

CKPTD_API int cuGetErrorString(int /*error*/, const char** text) {
  *text = "a fake failure";
  return kSuccess;
}

CKPTD_API int cuPointerGetAttribute(void* out, int attribute, Address address) {
  const std::lock_guard lock(mutex);
  const Allocation* allocation = allocation_at(address, 1);
  if (allocation == nullptr || attribute != kAttributeDeviceOrdinal) return kInvalidValue;
  *static_cast<int*>(out) = allocation->device;
  return kSuccess;
}

CKPTD_API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

CKPTD_API int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &devices.at(device);
  return kSuccess;
}

CKPTD_API int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(static_cast<Device*>(context));
  return kSuccess;
}

CKPTD_API int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

CKPTD_API int cuCtxSynchronize() {
  if (contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  // The worst order: a copy that did not wait for a kernel reads what was there before it.
  for (const auto& copy : std::exchange(contexts.back()->copies, {})) copy();
  for (const auto& kernel : std::exchange(contexts.back()->kernels, {})) kernel();
  return kSuccess;
}

CKPTD_API int cuMemHostRegister_v2(void* memory, std::size_t size, unsigned /*flags*/) {
  if (contexts.empty()) return kInvalidContext;
  if (fake_cuda::switches().refuse_pinning) return kOutOfMemory;
  const std::lock_guard lock(mutex);
  return size > 0 && pinned.insert(memory).second ? kSuccess : kInvalidValue;
}

CKPTD_API int cuMemHostUnregister(void* memory) {
  const std::lock_guard lock(mutex);
  return pinned.erase(memory) == 1 ? kSuccess : kInvalidValue;
}

CKPTD_API int cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, void* /*stream*/) {
  const std::lock_guard lock(mutex);
  std::byte* bytes = nullptr;
  const int result = check_copy(from, size, &bytes);
  if (result == kSuccess) contexts.back()->copies.emplace_back([=] { std::memcpy(to, bytes, size); });
  return result;
}

CKPTD_API int cuMemcpyHtoD_v2(Address to, const void* from, std::size_t size) {
  const std::lock_guard lock(mutex);
  std::byte* bytes = nullptr;
  const int result = check_copy(to, size, &bytes);
  // From pageable memory, the real call may return once the bytes are staged.
  const auto* begin = static_cast<const std::byte*>(from);
  if (result == kSuccess) {
    contexts.back()->copies.emplace_back(
        [bytes, staged = std::vector(begin, begin + size)] { std::ranges::copy(staged, bytes); });
  }
  return result;
}

}  // extern "C"
