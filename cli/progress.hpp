#pragma once

#include <cstdint>
#include <string>

namespace ckptd::cli {

// One line on standard error, if that is a terminal, until it is destroyed. For one thread at a time.
class Progress {
 public:
  explicit Progress(const std::string& label);
  Progress(const Progress&) = delete;
  ~Progress();

  // Both are cheap enough to call for every chunk.
  void update(std::uint64_t done_bytes, std::uint64_t total_bytes);
  void pulse();  // for work of unknown size

 private:
  bool is_due();
  void draw(const std::string& bar, const std::string& figures);

  std::string label_;
  bool shown_;
  double started_s_;
  double drawn_at_s_ = 0;
};

}  // namespace ckptd::cli
