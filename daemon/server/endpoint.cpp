#include "daemon/server/endpoint.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>

#include "common/os/fail.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostScrapes = 32;
constexpr std::size_t kLongestRequest = 8192;
constexpr double kScrapeTimeout_s = 10;

std::string respond(const std::string& request, const std::function<std::string()>& page) {
  const bool found = request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?");
  const std::string body = found ? page() : "Only GET /metrics is served.\n";
  return cat("HTTP/1.1 ", found ? "200 OK" : "404 Not Found",
             "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ", body.size(),
             "\r\nConnection: close\r\n\r\n", body);
}

}  // namespace

void MetricsEndpoint::listen(std::uint16_t port) {
  if (port == port_) return;
  Fd socket;
  if (port != 0) {
    socket.reset(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const sockaddr_in address{
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int on = 1;
    if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
        ::listen(socket.get(), SOMAXCONN) != 0) {
      fail_errno("cannot serve metrics at 127.0.0.1:", port);
    }
  }
  listener_ = std::move(socket);
  port_ = port;
}

void MetricsEndpoint::serve(const std::function<std::string()>& page) {
  for (std::size_t taken = 0; listener_ && taken < kMostScrapes; ++taken) {
    Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) break;
    scrapes_.push_back({std::move(socket), monotonic_seconds() + kScrapeTimeout_s});
  }
  for (Scrape& scrape : std::exchange(scrapes_, {})) {
    if (!advance(scrape, page)) continue;
    if (scrapes_.size() == kMostScrapes)
      scrapes_.erase(scrapes_.begin());  // an idle connection makes room for a new one
    scrapes_.push_back(std::move(scrape));
  }
}

// Returns whether there is more to do.
bool MetricsEndpoint::advance(Scrape& scrape, const std::function<std::string()>& page) {
  if (monotonic_seconds() > scrape.deadline_s) return false;
  if (scrape.response.empty()) {
    std::array<char, kLongestRequest> bytes{};
    const ssize_t count = ::recv(scrape.socket.get(), bytes.data(), bytes.size(), 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    scrape.request.append(bytes.data(), static_cast<std::size_t>(count));
    if (scrape.request.find("\n\r\n") == std::string::npos &&
        scrape.request.find("\n\n") == std::string::npos)
      return scrape.request.size() < kLongestRequest;
    scrape.response = respond(scrape.request, page);
  }
  const ssize_t sent =
      ::send(scrape.socket.get(), scrape.response.data(), scrape.response.size(), MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN;
  scrape.response.erase(0, static_cast<std::size_t>(sent));
  return !scrape.response.empty();
}

}  // namespace ckptd
