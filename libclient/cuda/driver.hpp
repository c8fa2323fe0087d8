#pragma once

// The part of the CUDA driver's API that ckptd uses, declared here so that no toolkit is
// needed.

#include <cstddef>
#include <exception>
#include <map>
#include <string>

#include "common/os/mutex.hpp"

namespace ckptd::cuda {

using Handle = void*;  // a context, stream or event
using Address = unsigned long long;

inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;
inline constexpr int kAttributeDeviceOrdinal = 9;
inline constexpr unsigned kRegisterPortable = 1;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventSleepsWithoutTiming = 3;

class Driver {
  void* library_ = load();

  static void* load();
  [[nodiscard]] void* symbol(const char* name, bool needed) const;

  // Converts to the member's own type.
  struct Symbol {
    void* address;
    template <class... Args>
    using Function = int (*)(Args...);
    template <class... Args>
    operator Function<Args...>() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function<Args...>>(address);
    }
  };
  [[nodiscard]] Symbol find(const char* name, bool needed = true) const { return {symbol(name, needed)}; }

 public:
  int (*const error_string)(int, const char**) = find("cuGetErrorString");
  int (*const attribute)(void*, int, Address) = find("cuPointerGetAttribute");
  int (*const get_device)(int*, int) = find("cuDeviceGet");
  int (*const get_bus_id)(char*, int, int) = find("cuDeviceGetPCIBusId");
  int (*const retain)(Handle*, int) = find("cuDevicePrimaryCtxRetain");
  int (*const push)(Handle) = find("cuCtxPushCurrent_v2");
  int (*const pop)(Handle*) = find("cuCtxPopCurrent_v2");
  int (*const synchronize)() = find("cuCtxSynchronize");
  int (*const exchange_capture_mode)(int*) = find("cuThreadExchangeStreamCaptureMode");
  int (*const pin)(void*, std::size_t, unsigned) = find("cuMemHostRegister_v2");
  int (*const unpin)(void*) = find("cuMemHostUnregister");
  int (*const allocate)(Address*, std::size_t) = find("cuMemAlloc_v2");
  int (*const free)(Address) = find("cuMemFree_v2");
  int (*const to_host)(void*, Address, std::size_t, Handle) = find("cuMemcpyDtoHAsync_v2");
  int (*const to_device)(Address, const void*, std::size_t, Handle) = find("cuMemcpyHtoDAsync_v2");
  int (*const within_device)(Address, Address, std::size_t, Handle) = find("cuMemcpyDtoDAsync_v2");
  int (*const create_stream)(Handle*, unsigned) = find("cuStreamCreate");
  int (*const destroy_stream)(Handle) = find("cuStreamDestroy_v2");
  int (*const stream_wait)(Handle, Handle, unsigned) = find("cuStreamWaitEvent");
  int (*const finish_stream)(Handle) = find("cuStreamSynchronize");
  int (*const is_capturing)(Handle, int*) = find("cuStreamIsCapturing");
  int (*const create_event)(Handle*, unsigned) = find("cuEventCreate");
  int (*const destroy_event)(Handle) = find("cuEventDestroy_v2");
  int (*const record)(Handle, Handle) = find("cuEventRecord");
  int (*const wait)(Handle) = find("cuEventSynchronize");
  int (*const query)(Handle) = find("cuEventQuery");
  // These two are null in older drivers.
  int (*const context_record)(Handle, Handle) = find("cuCtxRecordEvent", false);
  int (*const context_wait)(Handle, Handle) = find("cuCtxWaitEvent", false);

  // Never destroyed, since slots may be unpinned while the process exits.
  static Driver& get();

  [[nodiscard]] std::string describe(int result) const;
  void check(int result, const char* action) const;
  [[nodiscard]] int device_at(int ordinal) const;
  Handle context_of(int ordinal);

 private:
  Mutex mutex_;
  std::map<int, Handle> contexts_ CKPTD_GUARDED_BY(mutex_);
};

// Makes a device current for this thread, and then puts back what the host had. Meanwhile its calls do not
// spoil a CUDA graph that another thread records.
class OnDevice {
 public:
  explicit OnDevice(int ordinal);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

  void synchronize() const { driver.check(driver.synchronize(), "wait for a device"); }

  Driver& driver = Driver::get();
  Handle context;

 private:
  int capture_mode_ = 2;  // relaxed; after the exchange, the thread's own
};

// For clean-ups. When they fail, the driver has shut down and let go of everything.
template <class Body>
void quietly_on(int device, Body body) noexcept {
  try {
    body(OnDevice(device).driver);
  } catch (const std::exception&) {
    return;
  }
}

inline Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

// For the threads of the host, which have a device current.
int device_of(const void* device_memory);
std::string bus_id(int device);

}  // namespace ckptd::cuda
