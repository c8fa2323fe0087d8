#include "libclient/cuda/cuda.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "libclient/cuda/cuda_driver.hpp"

namespace ckptd::cuda {
namespace {

// Some drivers refuse to register large ranges, and no copy may span two registrations. So both are cut at
// the multiples of this.
constexpr std::size_t kPieceBytes = 256 * kMiB;

Address address_of(const void* memory) { return reinterpret_cast<Address>(memory); }

std::size_t first_piece_bytes(std::span<const std::byte> memory) {
  return std::min<std::size_t>(kPieceBytes - address_of(memory.data()) % kPieceBytes, memory.size());
}

// Each piece is pinned just before its copy is queued, so that pinning the next overlaps that copy.
template <class Visit>
void for_each_piece(std::span<const std::byte> memory, int device, Pins* pins, Visit visit) {
  for (std::size_t at = 0; at < memory.size();) {
    const std::size_t size = first_piece_bytes(memory.subspan(at));
    if (pins != nullptr) pins->pin_through(device, memory.data() + at + size);
    visit(at, size);
    at += size;
  }
}

// For clean-ups. When they fail, the driver has shut down and let go of everything.
template <class Body>
void quietly_on(int device, Body body) noexcept {
  try {
    body(OnDevice(device).driver);
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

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

bool Pins::pin_next(int device, const std::byte* end) {
  const std::lock_guard lock(mutex_);
  std::byte* piece = memory_.data() + tried_bytes_;
  if (piece >= end) return false;
  const std::size_t size = first_piece_bytes(memory_.subspan(tried_bytes_));
  device_ = device;
  if (OnDevice(device).driver.pin(piece, size, kRegisterPortable) == 0) pieces_.push_back(piece);
  tried_bytes_ += size;
  return true;
}

void Pins::pin_through(int device, const std::byte* end) {
  while (pin_next(device, end)) {
  }
}

Pins::~Pins() {
  for (void* piece : pieces_) quietly_on(device_, [piece](const Driver& driver) { driver.unpin(piece); });
}

std::byte* Spare::get(int device, std::size_t size_bytes) {
  auto& block = blocks_[device];
  if (block.size() >= size_bytes) return block.data();
  const OnDevice on(device);
  if (!block.empty()) on.driver.free(address_of(std::exchange(block, {}).data()));
  Address address = 0;
  const int result = on.driver.allocate(&address, size_bytes);
  if (result == kOutOfMemory) return nullptr;
  on.driver.check(result, "allocate memory");
  block = {reinterpret_cast<std::byte*>(address), size_bytes};  // NOLINT(performance-no-int-to-ptr)
  return block.data();
}

void Spare::clear() noexcept {
  for (const auto& entry : std::exchange(blocks_, {})) {
    if (entry.second.empty()) continue;
    quietly_on(entry.first, [&](const Driver& driver) { driver.free(address_of(entry.second.data())); });
  }
}

Copies::~Copies() {
  for (const auto& entry : lanes_) {
    quietly_on(entry.first, [lane = entry.second](const Driver& driver) {
      // After an error, copies may still be under way into memory that is about to be reused.
      if (driver.record(lane.event, lane.stream) == 0) driver.wait(lane.event);
      driver.destroy_event(lane.event);
      driver.destroy_stream(lane.stream);
    });
  }
}

Copies::Lane Copies::lane_of(int device) {
  const std::lock_guard lock(mutex_);
  if (const auto found = lanes_.find(device); found != lanes_.end()) return found->second;
  const OnDevice on(device);
  const Driver& driver = on.driver;
  Lane lane;
  driver.check(driver.create_event(&lane.event, kEventSleepsWithoutTiming), "make an event");
  if (const int result = driver.create_stream(&lane.stream, kStreamNonBlocking); result != 0) {
    driver.destroy_event(lane.event);
    driver.check(result, "make a stream");
  }
  lanes_[device] = lane;
  const bool ordered = waiter_ == Waiter::device && driver.context_record != nullptr &&
                       driver.context_record(on.context, lane.event) == 0 &&
                       driver.stream_wait(lane.stream, lane.event, 0) == 0;
  if (!ordered) on.synchronize();
  return lane;
}

void Copies::download(int device, std::span<std::byte> to, const std::byte* from, Pins* pins) {
  Handle stream = lane_of(device).stream;
  const OnDevice on(device);
  for_each_piece(to, device, pins, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_host(to.data() + at, address_of(from + at), size, stream),
                    "copy from the GPU");
  });
}

void Copies::upload(int device, std::byte* to, std::span<const std::byte> from, Pins& pins) {
  Handle stream = lane_of(device).stream;
  const OnDevice on(device);
  for_each_piece(from, device, &pins, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_device(address_of(to + at), from.data() + at, size, stream),
                    "copy to the GPU");
  });
}

void Copies::duplicate(int device, std::span<std::byte> to, const std::byte* from) {
  Handle stream = lane_of(device).stream;
  const OnDevice on(device);
  on.driver.check(on.driver.within_device(address_of(to.data()), address_of(from), to.size(), stream),
                  "copy within the GPU");
}

void Copies::upload(int device, std::byte* to, std::span<const std::byte> from) {
  join(device);
  const OnDevice on(device);
  for_each_piece(from, device, nullptr, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_device_staged(address_of(to + at), from.data() + at, size),
                    "copy to the GPU");
  });
}

void Copies::hold_back_devices() {
  const std::lock_guard lock(mutex_);
  for (const auto& [device, lane] : lanes_) {
    const OnDevice on(device);
    const Driver& driver = on.driver;
    driver.check(driver.record(lane.event, lane.stream), "mark the copies");
    if (driver.context_wait == nullptr || driver.context_wait(on.context, lane.event) != 0)
      driver.check(driver.wait(lane.event), "finish the copies");
  }
}

void Copies::finish() {
  const std::lock_guard lock(mutex_);
  for (const auto& [device, lane] : lanes_) {
    const OnDevice on(device);
    if (waiter_ == Waiter::host) {
      on.synchronize();  // staged uploads are not on the side stream
    } else {
      on.driver.check(on.driver.record(lane.event, lane.stream), "mark the copies");
      on.driver.check(on.driver.wait(lane.event), "finish the copies");
    }
  }
}

}  // namespace ckptd::cuda
