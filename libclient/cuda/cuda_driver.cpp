#include "libclient/cuda/cuda_driver.hpp"

#include <dlfcn.h>

#include "common/os/fail.hpp"

namespace ckptd::cuda {

void* Driver::load() {
  void* library = ::dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr)
    fail(ErrorCode::io, "the state holds CUDA memory, but the CUDA driver cannot be loaded: ", ::dlerror());
  return library;
}

void* Driver::symbol(const char* name, bool needed) const {
  void* address = ::dlsym(library_, name);
  if (address == nullptr && needed) fail(ErrorCode::io, "the CUDA driver lacks ", name, ". Upgrade it");
  return address;
}

Driver& Driver::get() {
  static auto* const driver = new Driver;
  return *driver;
}

void Driver::check(int result, const char* action) const {
  if (result == 0) return;
  const char* text = nullptr;
  error_string(result, &text);
  fail(ErrorCode::io, "CUDA cannot ", action, ": ", text != nullptr ? text : "unknown error", " (", result,
       ")");
}

int Driver::device_at(int ordinal) const {
  int device = 0;
  check(get_device(&device, ordinal), "find a device");
  return device;
}

Handle Driver::context_of(int ordinal) {
  const std::lock_guard lock(mutex_);
  Handle& context = contexts_[ordinal];
  if (context == nullptr) check(retain(&context, device_at(ordinal)), "open a device");
  return context;
}

OnDevice::OnDevice(int ordinal) : context(driver.context_of(ordinal)) {
  driver.check(driver.push(context), "switch to a device");
  driver.exchange_capture_mode(&capture_mode_);
}

OnDevice::~OnDevice() {
  driver.exchange_capture_mode(&capture_mode_);
  Handle popped = nullptr;
  driver.pop(&popped);
}

}  // namespace ckptd::cuda
