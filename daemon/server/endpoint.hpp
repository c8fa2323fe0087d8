#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/os/fd.hpp"

namespace ckptd {

// Answers `GET /metrics` on the loopback interface, one request to a connection. It never blocks.
class MetricsEndpoint {
 public:
  // 0 stops listening. Throws when the port is taken, and then keeps the one that it had.
  void listen(std::uint16_t port);
  [[nodiscard]] std::uint16_t port() const { return port_; }
  // To be called several times a second.
  void serve(const std::function<std::string()>& page);

 private:
  struct Scrape {
    Fd socket;
    double deadline_s;
    std::string request;
    std::string response;
  };
  static bool advance(Scrape& scrape, const std::function<std::string()>& page);

  std::uint16_t port_ = 0;
  Fd listener_;
  std::vector<Scrape> scrapes_;
};

}  // namespace ckptd
