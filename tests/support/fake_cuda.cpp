#include "tests/support/fake_cuda.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace {

using Address = unsigned long long;
enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidContext = 201,
  kNotReady = 600,
  kLaunchFailed = 719,
  kNotSupported = 801,
  kCaptureUnsupported = 900
};
constexpr int kAttributeDeviceOrdinal = 9;

struct Stream;
// How far each stream must have got.
using Event = std::map<Stream*, std::size_t>;

struct Stream {
  std::vector<std::pair<Event, std::function<void()>>> work;
  std::size_t done = 0;
  std::size_t hangs_at = SIZE_MAX;  // the position of a collective that has not ended
};

// A device's primary context is its address.
struct Device {
  Stream kernels;
  Stream other;  // such as NCCL's
  Stream* recording = nullptr;
  bool graph_is_spoilt = false;
  std::deque<Stream> streams;
  Event barrier;  // all new work follows it
};

struct Allocation {
  Device* device;
  std::vector<std::byte> bytes;
};

std::mutex mutex;
std::array<Device, 2> devices;
std::map<Address, Allocation> allocations;
std::map<const std::byte*, std::size_t> pinned;
fake_cuda::Counts tally;
thread_local std::vector<Device*> contexts;
thread_local bool is_trainer = false;

// False when a collective is in the way.
bool reach(const Event& event) {
  for (const auto& [stream, count] : event) {
    for (; stream->done < count; ++stream->done) {
      const auto [after, action] = stream->work[stream->done];
      if (stream->done == stream->hangs_at || !reach(after)) return false;
      if (action) action();
    }
  }
  return true;
}

// On the trainer's thread it fails instead of blocking, so that the test ends.
int wait_for(const Event& event, std::unique_lock<std::mutex>& lock) {
  while (!reach(event)) {
    if (is_trainer) {
      ++tally.deadlocks;
      return kLaunchFailed;
    }
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  return kSuccess;
}

bool spoils_graph(Device& device) {
  device.graph_is_spoilt = device.recording != nullptr;
  return device.graph_is_spoilt;
}

Event end_of(Stream& stream) { return {{&stream, stream.work.size()}}; }

Event end_of(Device& device) {
  Event event = end_of(device.kernels);
  event.merge(end_of(device.other));
  for (Stream& stream : device.streams) event.merge(end_of(stream));
  return event;
}

std::byte* place(Device& device, std::vector<std::byte> content) {
  void* address = ::mmap(nullptr, content.size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[reinterpret_cast<Address>(address)] = {&device, std::move(content)};
  return static_cast<std::byte*>(address);
}

// Null unless one allocation has all of it.
Device* find(Address address, std::size_t size, std::byte*& bytes) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  auto& [start, allocation] = *--found;
  if (address + size > start + allocation.bytes.size()) return nullptr;
  bytes = allocation.bytes.data() + (address - start);
  return allocation.device;
}

int check_device(Address address, std::size_t size, std::byte*& bytes) {
  const Device* device = find(address, size, bytes);
  if (device == nullptr) return kInvalidValue;
  if (contexts.empty() || contexts.back() != device) return kInvalidContext;
  return fake_cuda::switches().fail_copies ? kLaunchFailed : kSuccess;
}

// A copy may not lie partly within a pinned range.
int check_host(const void* memory, std::size_t size) {
  const auto* begin = static_cast<const std::byte*>(memory);
  for (const auto& [start, length] : pinned) {
    if (begin < start + length && start < begin + size)
      return start <= begin && begin + size <= start + length ? kSuccess : kInvalidValue;
  }
  tally.unpinned_copies += is_trainer ? 1 : 0;
  return kSuccess;
}

int queue_copy(Stream* stream, void* to, const void* from, std::size_t size) {
  stream->work.emplace_back(contexts.back()->barrier, [=] { std::memcpy(to, from, size); });
  return kSuccess;
}

}  // namespace

namespace fake_cuda {

Switches& switches() {
  static Switches switches;
  return switches;
}

void reset() {
  const std::lock_guard lock(mutex);
  std::construct_at(&switches());
  is_trainer = true;
  tally = {};
}

Counts counts() {
  const std::lock_guard lock(mutex);
  tally.pinned_ranges = pinned.size();
  return tally;
}

std::byte* allocate(int device, std::span<const std::byte> content) {
  const std::lock_guard lock(mutex);
  is_trainer = true;
  return place(devices.at(device), {content.begin(), content.end()});
}

std::vector<std::byte> peek(const void* allocation) {
  const std::lock_guard lock(mutex);
  return allocations.at(reinterpret_cast<Address>(allocation)).bytes;
}

void launch_fill(void* allocation, std::byte value) {
  const std::lock_guard lock(mutex);
  Allocation& target = allocations.at(reinterpret_cast<Address>(allocation));
  target.device->kernels.work.emplace_back(target.device->barrier,
                                           [&target, value] { std::ranges::fill(target.bytes, value); });
}

void run_kernels(int device) {
  const std::lock_guard lock(mutex);
  reach(end_of(devices.at(device).kernels));
}

void* trainer_stream(int device) { return &devices.at(device).kernels; }

void launch_collective(int device, bool on_trainer_stream) {
  const std::lock_guard lock(mutex);
  Stream& stream = on_trainer_stream ? devices.at(device).kernels : devices.at(device).other;
  stream.hangs_at = stream.work.size();
  stream.work.emplace_back();
}

void end_collectives() {
  const std::lock_guard lock(mutex);
  for (Device& device : devices) device.kernels.hangs_at = device.other.hangs_at = SIZE_MAX;
}

void begin_graph(int device, bool on_trainer_stream) {
  const std::lock_guard lock(mutex);
  devices.at(device).recording = on_trainer_stream ? &devices.at(device).kernels : &devices.at(device).other;
}

bool end_graph(int device) {
  const std::lock_guard lock(mutex);
  devices.at(device).recording = nullptr;
  return !std::exchange(devices.at(device).graph_is_spoilt, false);
}

std::size_t contexts_on_this_thread() { return contexts.size(); }

}  // namespace fake_cuda

extern "C" {

CKPTD_API int cuGetErrorString(int /*error*/, const char** text) {
  *text = "a fake failure";
  return kSuccess;
}

CKPTD_API int cuPointerGetAttribute(int* out, int attribute, Address address) {
  if (!is_trainer && contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  std::byte* bytes = nullptr;
  const Device* device = find(address, 1, bytes);
  if (device == nullptr || attribute != kAttributeDeviceOrdinal) return kInvalidValue;
  *out = static_cast<int>(device - devices.data());
  return kSuccess;
}

CKPTD_API int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return kSuccess;
}

CKPTD_API int cuDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "FFFF:FF:0%d.0", device);
  return kSuccess;
}

CKPTD_API int cuDevicePrimaryCtxRetain(Device** context, int device) {
  *context = &devices.at(device);
  return kSuccess;
}

CKPTD_API int cuCtxPushCurrent_v2(Device* context) {
  contexts.push_back(context);
  return kSuccess;
}

CKPTD_API int cuCtxPopCurrent_v2(Device** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

CKPTD_API int cuThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  std::swap(current, *mode);
  return kSuccess;
}

CKPTD_API int cuCtxSynchronize() {
  if (contexts.empty()) return kInvalidContext;
  std::unique_lock lock(mutex);
  if (spoils_graph(*contexts.back())) return kCaptureUnsupported;
  tally.waits += is_trainer ? 1 : 0;
  // The worst order: a copy that did not wait for a kernel reads what was there before it.
  for (Stream& stream : contexts.back()->streams) reach(end_of(stream));
  return wait_for(end_of(*contexts.back()), lock);
}

CKPTD_API int cuStreamSynchronize(Stream* stream) {
  std::unique_lock lock(mutex);
  return wait_for(end_of(*stream), lock);
}

CKPTD_API int cuStreamIsCapturing(Stream* stream, int* status) {
  if (contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  *status = contexts.back()->recording == stream ? 1 : 0;
  return kSuccess;
}

CKPTD_API int cuEventQuery(Event* event) {
  if (!is_trainer && fake_cuda::switches().stall_other_threads) return kNotReady;
  const std::lock_guard lock(mutex);
  tally.waits += is_trainer ? 1 : 0;
  return reach(*event) ? kSuccess : kNotReady;
}

CKPTD_API int cuStreamCreate(Stream** stream, unsigned /*flags*/) {
  if (contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  *stream = &contexts.back()->streams.emplace_back();
  ++tally.streams_and_events;
  return kSuccess;
}

CKPTD_API int cuStreamDestroy_v2(Stream* /*stream*/) {
  const std::lock_guard lock(mutex);
  --tally.streams_and_events;
  return kSuccess;
}

CKPTD_API int cuEventCreate(Event** event, unsigned /*flags*/) {
  if (contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  *event = new Event;
  ++tally.streams_and_events;
  return kSuccess;
}

CKPTD_API int cuEventDestroy_v2(Event* event) {
  const std::lock_guard lock(mutex);
  delete event;
  --tally.streams_and_events;
  return kSuccess;
}

CKPTD_API int cuEventRecord(Event* event, Stream* stream) {
  const std::lock_guard lock(mutex);
  *event = end_of(*stream);
  return kSuccess;
}

CKPTD_API int cuStreamWaitEvent(Stream* stream, Event* event, unsigned /*flags*/) {
  const std::lock_guard lock(mutex);
  stream->work.emplace_back(*event, nullptr);
  return kSuccess;
}

CKPTD_API int cuCtxRecordEvent(Device* context, Event* event) {
  if (fake_cuda::switches().old_driver) return kNotSupported;
  const std::lock_guard lock(mutex);
  if (spoils_graph(*context)) return kCaptureUnsupported;
  *event = end_of(*context);
  return kSuccess;
}

CKPTD_API int cuCtxWaitEvent(Device* context, Event* event) {
  if (fake_cuda::switches().old_driver) return kNotSupported;
  const std::lock_guard lock(mutex);
  if (spoils_graph(*context)) return kCaptureUnsupported;
  for (const auto& [stream, count] : *event) context->barrier[stream] = count;
  return kSuccess;
}

CKPTD_API int cuEventSynchronize(Event* event) {
  while (!is_trainer && fake_cuda::switches().stall_other_threads)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::unique_lock lock(mutex);
  tally.waits += is_trainer ? 1 : 0;
  return wait_for(*event, lock);
}

CKPTD_API int cuMemAlloc_v2(Address* address, std::size_t size) {
  if (contexts.empty()) return kInvalidContext;
  if (fake_cuda::switches().refuse_memory) return kOutOfMemory;
  const std::lock_guard lock(mutex);
  *address = reinterpret_cast<Address>(place(*contexts.back(), std::vector<std::byte>(size)));
  ++tally.own_allocations;
  return kSuccess;
}

CKPTD_API int cuMemFree_v2(Address address) {
  std::unique_lock lock(mutex);
  wait_for(end_of(*contexts.back()), lock);
  --tally.own_allocations;
  return allocations.erase(address) == 1 ? kSuccess : kInvalidValue;
}

CKPTD_API int cuMemHostRegister_v2(std::byte* memory, std::size_t size, unsigned /*flags*/) {
  if (contexts.empty()) return kInvalidContext;
  if (fake_cuda::switches().refuse_pinning) return kOutOfMemory;
  const std::lock_guard lock(mutex);
  tally.pin_calls += is_trainer ? 1 : 0;
  return size > 0 && pinned.emplace(memory, size).second ? kSuccess : kInvalidValue;
}

CKPTD_API int cuMemHostUnregister(std::byte* memory) {
  std::unique_lock lock(mutex);
  wait_for(end_of(*contexts.back()), lock);
  return pinned.erase(memory) == 1 ? kSuccess : kInvalidValue;
}

CKPTD_API int cuMemcpyDtoHAsync_v2(void* to, Address from, std::size_t size, Stream* stream) {
  if (fake_cuda::switches().fail_downloads) return kLaunchFailed;
  std::unique_lock lock(mutex);
  std::byte* bytes = nullptr;
  if (const int result = std::max(check_device(from, size, bytes), check_host(to, size)); result != kSuccess)
    return result;
  queue_copy(stream, to, bytes, size);
  return fake_cuda::switches().refuse_pinning ? wait_for(end_of(*stream), lock) : kSuccess;
}

CKPTD_API int cuMemcpyHtoDAsync_v2(Address to, const void* from, std::size_t size, Stream* stream) {
  const std::lock_guard lock(mutex);
  std::byte* bytes = nullptr;
  const int result = std::max(check_device(to, size, bytes), check_host(from, size));
  tally.uploaded_bytes += size;
  return result != kSuccess ? result : queue_copy(stream, bytes, from, size);
}

CKPTD_API int cuMemcpyDtoDAsync_v2(Address to, Address from, std::size_t size, Stream* stream) {
  const std::lock_guard lock(mutex);
  std::byte* target = nullptr;
  std::byte* source = nullptr;
  const int result = std::max(check_device(to, size, target), check_device(from, size, source));
  return result != kSuccess ? result : queue_copy(stream, target, source, size);
}

}  // extern "C"
