#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>

#include "ckptd/tensor.hpp"
#include "common/os/mutex.hpp"
#include "libclient/cuda/memory.hpp"

namespace ckptd::cuda {

// A batch of copies, on a side stream of each device. They come after the work that the tensors' own streams
// had queued, and after nothing else: another stream may hold a receive that waits for as long as its sender
// likes, or be recording a graph that any call on the whole device would spoil. Threads may share it.
class Copies {
 public:
  // Who waits for the queued work. For a tensor without a stream, before CUDA 12.5, it is always the host.
  enum class Waiter : std::uint8_t { host, device };
  static constexpr double kDefaultTimeout_s = 1800;

  // `timeout_s` bounds the wait for the queued work, which may include a collective with a lost rank.
  explicit Copies(Waiter waiter = Waiter::host, double timeout_s = kDefaultTimeout_s);
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;
  ~Copies();

  // Puts later copies behind what is now queued on the tensor's stream. Returns its device, for the calls
  // below.
  int follow(const Tensor& tensor);
  // Waits for that work. Throws when the time is up, and then the batch `is_stuck`.
  void wait_for_queued_work();
  // From any thread: shortens that wait.
  void give_up_in(double seconds);
  // Copies may then still begin at any time, so the memory that they write must never be used again.
  [[nodiscard]] bool is_stuck() const { return stuck_; }

  // Both sides of these three stay in use until the end of `finish`. `pins` covers the host's side, if given.
  void download(int device, std::span<std::byte> to, const std::byte* from, Pins* pins = nullptr);
  void upload(int device, std::byte* to, std::span<const std::byte> from, Pins* pins = nullptr);
  void duplicate(int device, std::span<std::byte> to, const std::byte* from);
  // The host's side of these two is done with on return.
  void download_now(int device, std::span<std::byte> to, const std::byte* from, Pins* pins);
  void upload_now(int device, std::byte* to, std::span<const std::byte> from);

  // Makes later work on the followed streams wait for the copies so far, so their sources may then be
  // changed.
  void hold_back_streams();
  void finish();

 private:
  struct Lane {
    void* stream = nullptr;
    void* event = nullptr;
    std::map<void*, void*> followed;  // each stream, with an event at the end of its queued work
  };
  void* stream_on(int device);
  Lane& lane_on(int device) CKPTD_REQUIRES(mutex_);
  void wait_for_followed() CKPTD_REQUIRES(mutex_);

  const Waiter waiter_;
  const double started_s_;
  std::atomic<double> deadline_s_;
  std::atomic<bool> stuck_ = false;
  Mutex mutex_;
  std::map<int, Lane> lanes_ CKPTD_GUARDED_BY(mutex_);
};

}  // namespace ckptd::cuda
