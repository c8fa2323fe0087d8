#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/protocol.hpp"
#include "daemon/core/interval.hpp"
#include "store/retention.hpp"
#include "store/writer.hpp"

namespace ckptd {

// config/ckptd.toml documents every key.
struct Config {
  struct Daemon {
    double memory_share = 0.5;
    std::uint64_t memory_bytes = 0;  // used when not 0
    double ring_lifetime_s = 600;
    double idle_exit_s = 300;
    std::string log_level = "info";
  } daemon;
  std::uint32_t slots = 3;
  protocol::ClientConfig client;
  IntervalConfig interval;
  Retention retention;
  DiskOptions disk;
  WriteOptions write;
  double max_write_rate = 0;  // bytes a second; 0: no cap
};

enum class ConfigScope : std::uint8_t { daemon, run };

// Sets the keys that the TOML text has. `name` is its file, or empty for text that a program made.
// Throws Error, with the file, the line and the cure, and then leaves `config` as it was.
void apply_config(Config& config, std::string_view text, std::string_view name, ConfigScope scope);

}  // namespace ckptd
