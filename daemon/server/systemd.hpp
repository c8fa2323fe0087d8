#pragma once

// The daemon's side of the service manager's protocols. Without a manager, none of it has any effect.

#include <cstdint>
#include <map>
#include <string>

#include "common/os/fd.hpp"

namespace ckptd::systemd {

struct Inheritance {
  Fd listener;  // from socket activation
  std::string socket_path;
  std::map<std::string, Fd> stored;  // what the last daemon left in the descriptor store, by name
  std::size_t store_capacity = 0;
  double watchdog_s = 0;
};

// Takes what the manager passed. Call it once, before there are threads.
Inheritance inherit();
// For a daemon that a client starts, whose environment may be that of the client's own service.
void disown();

void notify(const std::string& assignments);
bool store(const std::string& name, int fd);
void unstore(const std::string& name);

// Feeds the watchdog, and keeps the status line fresh. It runs on the event loop, which never waits for a
// disk.
class Heartbeat {
 public:
  explicit Heartbeat(double watchdog_s);
  [[nodiscard]] bool is_due() const;
  // While `stopping`, each change of `progress` extends the manager's timeout.
  void beat(const std::string& status, bool stopping, std::uint64_t progress);

 private:
  bool managed_;
  double watchdog_s_;
  double beat_at_s_ = 0;
  std::string status_;
  bool stopping_ = false;
  std::uint64_t progress_ = 0;
};

}  // namespace ckptd::systemd
