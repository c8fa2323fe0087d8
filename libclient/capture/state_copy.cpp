#include "libclient/capture/state_copy.hpp"

#include <map>
#include <set>

namespace ckptd {
namespace {

constexpr std::uint64_t kBufferAlignment = 256;

const std::byte* bytes_of(const Tensor& tensor) { return static_cast<const std::byte*>(tensor.data); }

cuda::Copies::Waiter waiter_for(const StateCopy::Options& options) {
  return options.guarded.empty() && options.buffers == nullptr ? cuda::Copies::Waiter::host
                                                               : cuda::Copies::Waiter::device;
}

}  // namespace

StateCopy::StateCopy(const std::vector<Array>& arrays, const std::vector<const Tensor*>& sources,
                     ClientSlot& slot, const Options& options)
    : arrays_(arrays),
      slot_(slot),
      threads_(options.threads),
      waiting_(arrays.size()),
      device_(waiter_for(options), options.device_timeout_s) {
  std::set<std::pair<const void*, std::size_t>> guarded;
  for (const Tensor& tensor : options.guarded) guarded.emplace(tensor.data, tensor.size_bytes());

  std::vector<std::size_t> unguarded;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Tensor* source = sources[i];
    if (source == nullptr || (guarded.empty() && source->memory == Memory::host) || source->size_bytes() == 0)
      continue;
    const Strided strided(*source, arrays[i].order);
    const bool on_device = source->memory == Memory::cuda;
    if (!strided.contiguous()) {
      if (on_device)
        strided.gather(download_extent(*source, strided, options.device_timeout_s).data() - strided.lowest(),
                       0, place_of(i));
    } else if (guarded.contains({source->data, source->size_bytes()})) {
      waiting_[i] = bytes_of(*source);
      // Now, so that the copy follows the work up to this save and not the next step's.
      if (on_device) from_device_.emplace_back(i, device_.follow(*source));
    } else if (on_device) {
      unguarded.push_back(i);
    }
  }
  start_on_devices(sources, unguarded, options.buffers);

  std::vector<ChunkPlace> at_once;
  for (const ChunkPlace& place : chunk_places(arrays)) {
    if (sources[place.array] == nullptr || sources[place.array]->memory != Memory::host) continue;
    (waiting_[place.array] != nullptr ? from_host_ : at_once).push_back(place);
  }
  for_each_in_parallel(at_once, slot.payload(), threads_, [&](const ChunkPlace& place) {
    const Tensor& source = *sources[place.array];
    const Strided strided(source, arrays[place.array].order);
    const auto to = place_of(place.array).subspan(place.offset, place.size_bytes);
    if (strided.contiguous()) {
      copy_bytes(to.data(), {bytes_of(source) + place.offset, to.size()});
    } else {
      strided.gather(bytes_of(source), place.offset, to);
    }
  });
  if (can_wait() && !unguarded.empty()) device_.hold_back_streams();
}

std::span<std::byte> StateCopy::place_of(std::size_t array) const {
  return slot_.payload().subspan(arrays_[array].slot_offset, arrays_[array].size_bytes());
}

void StateCopy::start_on_devices(const std::vector<const Tensor*>& sources,
                                 const std::vector<std::size_t>& unguarded, cuda::DeviceBuffers* buffers) {
  std::map<int, std::vector<std::size_t>> by_device;
  for (const std::size_t i : unguarded) by_device[device_.follow(*sources[i])].push_back(i);
  for (const auto& [device, indices] : by_device) {
    std::uint64_t total = 0;
    for (const std::size_t i : indices) total += round_up(arrays_[i].size_bytes(), kBufferAlignment);
    std::byte* room = buffers != nullptr ? buffers->get(device, total) : nullptr;
    lacked_room_ = lacked_room_ || (buffers != nullptr && room == nullptr);
    for (const std::size_t i : indices) {
      if (room == nullptr) {
        device_.download(device, place_of(i), bytes_of(*sources[i]), &slot_.pins);
        continue;
      }
      device_.duplicate(device, {room, arrays_[i].size_bytes()}, bytes_of(*sources[i]));
      waiting_[i] = room;
      from_device_.emplace_back(i, device);
      room += round_up(arrays_[i].size_bytes(), kBufferAlignment);
    }
  }
}

void StateCopy::finish() {
  device_.wait_for_queued_work();  // a copy to memory that is not pinned would wait without a deadline
  for (const auto& [i, device] : from_device_)
    device_.download(device, place_of(i), waiting_[i], &slot_.pins);
  for_each_in_parallel(from_host_, slot_.payload(), threads_, [this](const ChunkPlace& place) {
    copy_bytes(place_of(place.array).data() + place.offset,
               {waiting_[place.array] + place.offset, place.size_bytes});
  });
  device_.finish();
}

}  // namespace ckptd
