#include "libclient/cuda/memory.hpp"

#include <algorithm>
#include <utility>

#include "common/os/limits.hpp"
#include "libclient/cuda/driver.hpp"
#include "libclient/cuda/release.hpp"

namespace ckptd::cuda {
namespace {

void free_later(int device, std::span<std::byte> block) {
  if (block.empty()) return;
  release_later([device, block] {
    quietly_on(device, [block](const Driver& driver) { driver.free(address_of(block.data())); });
  });
}

}  // namespace

std::size_t first_piece_bytes(std::span<const std::byte> memory) {
  constexpr std::size_t kPieceBytes = 256 * kMiB;
  return std::min<std::size_t>(kPieceBytes - address_of(memory.data()) % kPieceBytes, memory.size());
}

bool Pins::pin_next(int device, const std::byte* end) {
  const Lock lock(mutex_);
  std::byte* piece = memory_.data() + tried_bytes_;
  if (piece >= end) return false;
  const std::size_t size = first_piece_bytes(memory_.subspan(tried_bytes_));
  device_ = device;
  if (const int result = OnDevice(device).driver.pin(piece, size, kRegisterPortable); result == 0) {
    pieces_.push_back(piece);
  } else {
    refusal_ = result;
  }
  tried_bytes_ += size;
  return true;
}

void Pins::pin_through(int device, const std::byte* end) {
  while (pin_next(device, end)) {
  }
}

bool Pins::any() const {
  const Lock lock(mutex_);
  return !pieces_.empty();
}

std::string Pins::refusal() const { return refusal_ == 0 ? "" : Driver::get().describe(refusal_); }

Pins::~Pins() {
  for (void* piece : pieces_) quietly_on(device_, [piece](const Driver& driver) { driver.unpin(piece); });
}

std::byte* DeviceBuffers::get(int device, std::size_t size_bytes) {
  auto& block = blocks_[device];
  if (block.size() >= size_bytes) return block.data();
  free_later(device, std::exchange(block, {}));
  wait_for_releases();  // there may be no room for both
  const OnDevice on(device);
  Address address = 0;
  const int result = on.driver.allocate(&address, size_bytes);
  if (result == kOutOfMemory) return nullptr;
  on.driver.check(result, "allocate memory");
  block = {reinterpret_cast<std::byte*>(address), size_bytes};  // NOLINT(performance-no-int-to-ptr)
  return block.data();
}

void DeviceBuffers::clear() {
  for (const auto& [device, block] : std::exchange(blocks_, {})) free_later(device, block);
}

}  // namespace ckptd::cuda
