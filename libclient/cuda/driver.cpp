#include "libclient/cuda/driver.hpp"

#include <dlfcn.h>

#include <array>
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

std::string Driver::describe(int result) const {
  const char* text = nullptr;
  error_string(result, &text);
  return cat(text != nullptr ? text : "unknown error", " (", result, ")");
}

void Driver::check(int result, const char* action) const {
  if (result != 0) fail(ErrorCode::io, "CUDA cannot ", action, ": ", describe(result));
}

int Driver::device_at(int ordinal) const {
  int device = 0;
  check(get_device(&device, ordinal), "find a device");
  return device;
}

Handle Driver::context_of(int ordinal) {
  const Lock lock(mutex_);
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

int device_of(const void* device_memory) {
  const Driver& driver = Driver::get();
  int ordinal = 0;
  driver.check(driver.attribute(&ordinal, kAttributeDeviceOrdinal, address_of(device_memory)),
               "find a tensor's device");
  return ordinal;
}

std::string bus_id(int device) {
  const Driver& driver = Driver::get();
  std::array<char, 32> text{};
  return driver.get_bus_id(text.data(), text.size() - 1, driver.device_at(device)) == 0 ? text.data() : "";
}

}  // namespace ckptd::cuda
