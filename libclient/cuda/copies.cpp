#include "libclient/cuda/copies.hpp"

#include <algorithm>

#include "common/os/fail.hpp"
#include "common/os/system.hpp"
#include "libclient/cuda/driver.hpp"
#include "libclient/cuda/release.hpp"

namespace ckptd::cuda {
namespace {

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

void refuse_if_recording(const Driver& driver, Handle stream) {
  int recording = 0;
  driver.check(driver.is_capturing(stream, &recording), "inspect a tensor's stream");
  if (recording != 0) {
    fail(ErrorCode::invalid_argument,
         "a tensor's stream is recording a CUDA graph, whose work has not run. Save and restore outside the "
         "capture");
  }
}

}  // namespace

Copies::Copies(Waiter waiter, double timeout_s)
    : waiter_(waiter), started_s_(monotonic_seconds()), deadline_s_(started_s_ + timeout_s) {}

Copies::~Copies() {
  for (const auto& entry : lanes_) {
    auto destroy = [device = entry.first, lane = entry.second] {
      quietly_on(device, [&lane](const Driver& driver) {
        // After an error, copies may still be under way into memory that is about to be reused.
        if (driver.record(lane.event, lane.stream) == 0) driver.wait(lane.event);
        for (const auto& [stream, event] : lane.followed) driver.destroy_event(event);
        driver.destroy_event(lane.event);
        driver.destroy_stream(lane.stream);
      });
    };
    stuck_ ? release_later(destroy) : destroy();
  }
}

Copies::Lane& Copies::lane_on(int device) {
  if (const auto found = lanes_.find(device); found != lanes_.end()) return found->second;
  const OnDevice on(device);
  Lane lane;
  on.driver.check(on.driver.create_event(&lane.event, kEventSleepsWithoutTiming), "make an event");
  if (const int result = on.driver.create_stream(&lane.stream, kStreamNonBlocking); result != 0) {
    on.driver.destroy_event(lane.event);
    on.driver.check(result, "make a stream");
  }
  return lanes_[device] = lane;
}

void* Copies::stream_on(int device) {
  const Lock lock(mutex_);
  return lanes_.at(device).stream;
}

int Copies::follow(const Tensor& tensor) {
  const int device = device_of(tensor.data);
  const Lock lock(mutex_);
  Lane& lane = lane_on(device);
  if (lane.followed.contains(tensor.stream)) return device;
  const OnDevice on(device);
  const Driver& driver = on.driver;
  Handle event = nullptr;
  driver.check(driver.create_event(&event, kEventSleepsWithoutTiming), "make an event");
  lane.followed[tensor.stream] = event;
  if (tensor.stream != nullptr) {
    refuse_if_recording(driver, tensor.stream);
    driver.check(driver.record(event, tensor.stream), "mark a tensor's stream");
  } else if (driver.context_record == nullptr || driver.context_record(on.context, event) != 0) {
    on.synchronize();
  }
  if (waiter_ == Waiter::host) {
    wait_for_followed();
  } else {
    driver.check(driver.stream_wait(lane.stream, event, 0), "order the copies");
  }
  return device;
}

void Copies::wait_for_queued_work() {
  const Lock lock(mutex_);
  wait_for_followed();
}

// It polls, since the driver's own wait has no deadline.
void Copies::wait_for_followed() {
  const double began_s = monotonic_seconds();
  for (const auto& [device, lane] : lanes_) {
    const OnDevice on(device);
    for (const auto& [stream, event] : lane.followed) {
      for (int result = 0; (result = on.driver.query(event)) != 0;) {
        if (result != kNotReady) on.driver.check(result, "finish the work queued before the copies");
        const double now_s = monotonic_seconds();
        if (now_s > deadline_s_) {
          stuck_ = true;
          fail(ErrorCode::timeout, "timed out after ", format_seconds(now_s - started_s_),
               " waiting for the work queued on GPU ", device,
               ". A collective there may be waiting for a rank that is lost");
        }
        sleep_seconds(std::clamp((now_s - began_s) / 100, 20e-6, 0.01));
      }
    }
  }
}

void Copies::give_up_in(double seconds) {
  deadline_s_ = std::min<double>(deadline_s_, monotonic_seconds() + seconds);
}

void Copies::download(int device, std::span<std::byte> to, const std::byte* from, Pins* pins) {
  Handle stream = stream_on(device);
  const OnDevice on(device);
  for_each_piece(to, device, pins, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_host(to.data() + at, address_of(from + at), size, stream),
                    "copy from the GPU");
  });
}

void Copies::upload(int device, std::byte* to, std::span<const std::byte> from, Pins* pins) {
  Handle stream = stream_on(device);
  const OnDevice on(device);
  for_each_piece(from, device, pins, [&](std::size_t at, std::size_t size) {
    on.driver.check(on.driver.to_device(address_of(to + at), from.data() + at, size, stream),
                    "copy to the GPU");
  });
}

void Copies::duplicate(int device, std::span<std::byte> to, const std::byte* from) {
  Handle stream = stream_on(device);
  const OnDevice on(device);
  on.driver.check(on.driver.within_device(address_of(to.data()), address_of(from), to.size(), stream),
                  "copy within the GPU");
}

void Copies::download_now(int device, std::span<std::byte> to, const std::byte* from, Pins* pins) {
  download(device, to, from, pins);
  const OnDevice on(device);
  on.driver.check(on.driver.finish_stream(stream_on(device)), "copy from the GPU");
}

void Copies::upload_now(int device, std::byte* to, std::span<const std::byte> from) {
  upload(device, to, from);
  const OnDevice on(device);
  on.driver.check(on.driver.finish_stream(stream_on(device)), "copy to the GPU");
}

void Copies::hold_back_streams() {
  const Lock lock(mutex_);
  for (const auto& [device, lane] : lanes_) {
    const OnDevice on(device);
    const Driver& driver = on.driver;
    driver.check(driver.record(lane.event, lane.stream), "mark the copies");
    for (const auto& [stream, event] : lane.followed) {
      if (stream != nullptr) {
        driver.check(driver.stream_wait(stream, lane.event, 0), "order a tensor's stream");
      } else if (driver.context_wait == nullptr || driver.context_wait(on.context, lane.event) != 0) {
        driver.check(driver.wait(lane.event), "finish the copies");
      }
    }
  }
}

void Copies::finish() {
  const Lock lock(mutex_);
  wait_for_followed();
  for (const auto& [device, lane] : lanes_) {
    const OnDevice on(device);
    on.driver.check(on.driver.record(lane.event, lane.stream), "mark the copies");
    on.driver.check(on.driver.wait(lane.event), "finish the copies");
  }
}

}  // namespace ckptd::cuda
