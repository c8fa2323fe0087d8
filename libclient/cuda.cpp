#include "libclient/cuda.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>

#include "common/fail.hpp"
#include "common/limits.hpp"

namespace ckptd::cuda {
namespace {

using Context = void*;
using Address = unsigned long long;

constexpr int kAttributeDeviceOrdinal = 9;
constexpr unsigned kRegisterPortable = 1;
// Some drivers refuse to register large ranges, and no copy may span two registrations. So both are cut at
// the multiples of this.
constexpr std::size_t kPieceBytes = 256 * kMiB;

template <class Byte, class Visit>
void for_each_piece(std::span<Byte> memory, Visit visit) {
  for (std::size_t at = 0; at < memory.size();) {
    const std::size_t to_boundary =
        kPieceBytes - reinterpret_cast<std::uintptr_t>(memory.data() + at) % kPieceBytes;
    const std::size_t size = std::min(to_boundary, memory.size() - at);
    visit(at, size);
    at += size;
  }
}

class Driver {
  void* library_ = load();

  static void* load() {
    void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
    if (library == nullptr)
      fail(ErrorCode::io, "the state holds CUDA memory, but the CUDA driver cannot be loaded: ", ::dlerror());
    return library;
  }
  template <class... Args>
  auto function(const char* name) const -> int (*)(Args...) {
    void* symbol = ::dlsym(library_, name);
    if (symbol == nullptr) fail(ErrorCode::io, "the CUDA driver lacks ", name, ". Upgrade it");
    return reinterpret_cast<int (*)(Args...)>(symbol);
  }

 public:
  int (*const error_string)(int, const char**) = function<int, const char**>("cuGetErrorString");
  int (*const attribute)(void*, int, Address) = function<void*, int, Address>("cuPointerGetAttribute");
  int (*const get_device)(int*, int) = function<int*, int>("cuDeviceGet");
  int (*const retain)(Context*, int) = function<Context*, int>("cuDevicePrimaryCtxRetain");
  int (*const push)(Context) = function<Context>("cuCtxPushCurrent_v2");
  int (*const pop)(Context*) = function<Context*>("cuCtxPopCurrent_v2");
  int (*const synchronize)() = function<>("cuCtxSynchronize");
  int (*const pin)(void*, std::size_t,
                   unsigned) = function<void*, std::size_t, unsigned>("cuMemHostRegister_v2");
  int (*const unpin)(void*) = function<void*>("cuMemHostUnregister");
  int (*const to_host)(void*, Address, std::size_t,
                       void*) = function<void*, Address, std::size_t, void*>("cuMemcpyDtoHAsync_v2");
  int (*const to_device)(Address, const void*,
                         std::size_t) = function<Address, const void*, std::size_t>("cuMemcpyHtoD_v2");

  // Never destroyed, since slots may be unpinned while the process exits.
  static Driver& get() {
    static auto* const driver = new Driver;
    return *driver;
  }

  void check(int result, const char* action) const {
    if (result == 0) return;
    const char* text = nullptr;
    error_string(result, &text);
    fail(ErrorCode::io, "CUDA cannot ", action, ": ", text != nullptr ? text : "unknown error", " (", result,
         ")");
  }

  int device_of(const void* memory) const {
    int ordinal = 0;
    check(attribute(&ordinal, kAttributeDeviceOrdinal, reinterpret_cast<Address>(memory)),
          "find a tensor's device");
    return ordinal;
  }

  Context context_of(int ordinal) {
    const std::lock_guard lock(mutex_);
    Context& context = contexts_[ordinal];
    if (context == nullptr) {
      int device = 0;
      check(get_device(&device, ordinal), "find a device");
      check(retain(&context, device), "open a device");
    }
    return context;
  }

 private:
  std::mutex mutex_;
  std::map<int, Context> contexts_;
};

// Makes a device current for this thread, and then puts back what the host had.
class OnDevice {
 public:
  explicit OnDevice(int ordinal) {
    driver.check(driver.push(driver.context_of(ordinal)), "switch to a device");
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    Context popped = nullptr;
    driver.pop(&popped);
  }
  void synchronize() const { driver.check(driver.synchronize(), "wait for a device"); }

  Driver& driver = Driver::get();
};

}  // namespace

Registration::Registration(std::span<std::byte> memory, const void* device_memory)
    : device_(Driver::get().device_of(device_memory)) {
  const OnDevice on(device_);
  for_each_piece(memory, [&](std::size_t at, std::size_t size) {
    if (on.driver.pin(memory.data() + at, size, kRegisterPortable) == 0)
      pieces_.push_back(memory.data() + at);
  });
}

Registration::~Registration() {
  try {
    const OnDevice on(device_);
    for (void* piece : pieces_) on.driver.unpin(piece);
  } catch (const Error&) {
    return;  // the driver has shut down, and let go of the memory
  }
}

Copies::~Copies() {
  try {
    finish();
  } catch (const Error&) {
    return;  // reached only while another error is on its way out
  }
}

int Copies::join(const void* device_memory) {
  const int device = Driver::get().device_of(device_memory);
  const std::lock_guard lock(mutex_);
  if (devices_.insert(device).second) OnDevice(device).synchronize();
  return device;
}

void Copies::download(std::span<std::byte> to, const std::byte* from) {
  const OnDevice on(join(from));
  for_each_piece(to, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_host(to.data() + at, reinterpret_cast<Address>(from + at), size, nullptr),
                    "copy from the GPU");
  });
}

void Copies::upload(std::byte* to, std::span<const std::byte> from) {
  const OnDevice on(join(to));
  for_each_piece(from, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_device(reinterpret_cast<Address>(to + at), from.data() + at, size),
                    "copy to the GPU");
  });
}

void Copies::finish() {
  const std::lock_guard lock(mutex_);
  for (const int device : std::exchange(devices_, {})) OnDevice(device).synchronize();
}

}  // namespace ckptd::cuda
