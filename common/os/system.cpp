#include "common/os/system.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/random.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <optional>
#include <vector>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/mutex.hpp"

namespace ckptd {

double monotonic_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

std::uint64_t random_u64() {
  std::uint64_t value = 0;
  while (::getrandom(&value, sizeof value, 0) != sizeof value) {
    if (errno != EINTR) fail_errno("cannot get random bytes");
  }
  return value;
}

unsigned usable_cores() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) == 0) return static_cast<unsigned>(CPU_COUNT(&set));
  return std::max(1U, std::thread::hardware_concurrency());
}

namespace {

// Empty on an error, which errno then names.
std::optional<std::string> read_up_to(const std::string& path, std::size_t limit_bytes) {
  const Fd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> buffer{};
  while (fd && text.size() <= limit_bytes) {
    const ssize_t count = ::read(fd.get(), buffer.data(), buffer.size());
    if (count == 0) return text;
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  if (fd) errno = EFBIG;
  return std::nullopt;
}

}  // namespace

std::string read_system_file(const std::string& path) { return read_up_to(path, kMiB).value_or(""); }

std::string read_config_file(const std::string& path) {
  auto text = read_up_to(path, limits::kJsonBytes);
  if (!text) fail_errno("cannot read the config ", in_quotes(path));
  return std::move(*text);
}

Fd duplicate(int fd) {
  Fd copy(::fcntl(fd, F_DUPFD_CLOEXEC, 3));
  if (!copy) fail_errno("cannot duplicate a file descriptor");
  return copy;
}

std::thread start_thread(std::function<void()> body) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
    sigset_t previous{};
  } const blocked;
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    throw SystemError(error.code().value(), "cannot start a thread");
  }
}

void run_parallel(unsigned threads, const std::function<void(unsigned)>& body) {
  Mutex mutex;  // guards `first`
  std::exception_ptr first;
  const auto guarded = [&](unsigned worker) {
    try {
      body(worker);
    } catch (...) {
      const Lock lock(mutex);
      if (!first) first = std::current_exception();
    }
  };
  std::vector<std::thread> others;
  others.reserve(threads);
  for (unsigned worker = 1; worker < threads; ++worker) {
    try {
      others.push_back(start_thread([&guarded, worker] { guarded(worker); }));
    } catch (const SystemError&) {
      break;
    }
  }
  guarded(0);
  for (auto& thread : others) thread.join();
  if (first) std::rethrow_exception(first);
}

}  // namespace ckptd
