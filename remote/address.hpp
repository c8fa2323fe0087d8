#pragma once

// A remote's URL, which may hold credentials, and the run's id that is appended to it.

#include <cstdint>
#include <string>
#include <string_view>

namespace ckptd::remote {

// config/ckptd.toml documents these.
struct Options {
  std::string url;  // empty: no remote
  std::string rclone = "rclone";
  std::string rclone_config;
  double max_upload_rate = 0;  // bytes a second; 0: no cap
  std::uint64_t max_backlog = 8;
  double timeout_s = 60;
};

// Empty when it is fine. Otherwise it completes "the URL", and quotes none of it.
std::string url_fault(std::string_view url);
// Throws unless the id can be one directory's name on any remote.
void check_run_id(const std::string& run_id);

std::string run_url(const std::string& url, const std::string& run_id);
// With "***" in place of a connection string's parameters.
std::string shown_url(const std::string& url);
bool is_abridged(const std::string& shown);
// Hides those parameters wherever a text quotes them.
std::string without_secrets(std::string text, const std::string& url);

}  // namespace ckptd::remote
