#pragma once

#include <memory>

#include "libclient/capture/source_reader.hpp"
#include "libclient/session/session.hpp"

namespace ckptd {

// The trainer's side of a snapshot that is streamed (common/ipc/window.hpp).
class Feeder {
 public:
  // Opens the window of a slot that is still being written. `layout` and `cells` must outlive it.
  Feeder(Slot& slot, const SlotLayout& layout, const ChunkTable& cells, double device_timeout_s);
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;
  ~Feeder() { close(); }

  // Gives the daemon what it asks for until the snapshot is durable, and returns false if it is given up
  // instead. The window is closed however it ends. If a signal handler calls it again meanwhile, that call
  // does the rest.
  bool run(Session& session, const Ticket& ticket);
  // One round of that. Returns whether there were any.
  bool answer_requests();

 private:
  void close();

  const std::shared_ptr<Slot> slot_;
  const SlotLayout& layout_;
  const ChunkTable& cells_;
  const std::vector<std::size_t> piece_starts_;
  SourceReader reader_;
  bool is_over_ = false;
  bool is_durable_ = false;
};

}  // namespace ckptd
