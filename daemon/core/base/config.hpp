#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/ipc/protocol.hpp"
#include "daemon/core/base/interval.hpp"
#include "daemon/core/base/log.hpp"
#include "remote/address.hpp"
#include "store/chunks/writer.hpp"
#include "store/history/retention.hpp"

namespace ckptd {

// config/ckptd.toml documents every key.
struct Config {
  struct Daemon {
    double memory_share = 0.5;
    std::uint64_t memory_bytes = 0;  // used when not 0
    double ring_lifetime_s = 600;
    double min_free_share = 0.05;
    double max_write_rate = 0;  // of all runs together
    std::uint32_t concurrent_writes = 3;
    double idle_exit_s = 300;
    log::Level log_level = log::Level::info;
    std::uint16_t metrics_port = 0;  // 0: off

    // `total_bytes` is what the machine or the cgroup has in all.
    [[nodiscard]] std::uint64_t budget_bytes(std::uint64_t total_bytes) const {
      return memory_bytes != 0 ? memory_bytes
                               : static_cast<std::uint64_t>(memory_share * static_cast<double>(total_bytes));
    }
  } daemon;
  std::uint32_t slots = 3;
  protocol::ClientConfig client;
  IntervalConfig interval;
  Retention retention;
  DiskOptions disk;
  WriteOptions write;
  double max_write_rate = 0;  // bytes a second; 0: no cap
  double scrub_rate = 0;      // the same; 0: no scrub
  struct Hooks {
    std::vector<std::string> on_commit;
    double timeout_s = 600;
  } hooks;
  remote::Options remote;
  Retention remote_overrides;
  std::map<std::string, std::string> origins;  // FILE:LINE, for each key that a file set

  // [retention], except where [remote] has the same key.
  [[nodiscard]] Retention remote_retention() const;
};

enum class ConfigScope : std::uint8_t { daemon, run };

// Sets the keys that the TOML text has. `name` is its file, or empty for text that a program made.
// Throws Error, with the file, the line and the cure, and then leaves `config` as it was.
void apply_config(Config& config, std::string_view text, std::string_view name, ConfigScope scope);

// The `chosen` file alone; without one, those of the system's and the user's that exist, in that order.
std::vector<std::string> daemon_config_files(const std::string& chosen);
Config load_config(const std::vector<std::string>& files);

struct ConfigEntry {
  std::string key;
  Value value;
  std::string origin;  // empty for a built-in default
};
std::vector<ConfigEntry> describe_config(Config config);

}  // namespace ckptd
