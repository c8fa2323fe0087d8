// gloo tells of a message's end only to a thread that waits for it. So each message gets a thread, which also
// keeps the library's own from waiting for the GIL.

#include "python/native/transport.hpp"

#include <atomic>

#include "common/os/fail.hpp"
#include "common/os/mutex.hpp"
#include "common/os/system.hpp"

namespace ckptd::python {
namespace {

class Link : public std::enable_shared_from_this<Link> {
 public:
  explicit Link(const nb::object& link) : link_(share(link)) {}

  std::function<bool()> start(const char* verb, std::optional<std::uint32_t> rank, int tag,
                              std::span<const std::byte> bytes) {
    const auto outcome = std::make_shared<Outcome>();
    const Lock lock(mutex_);
    start_thread([=, self = shared_from_this(), turn = started_] {
      outcome->error = self->carry(turn, verb, rank, tag, bytes);
      outcome->is_over = true;
    }).detach();
    ++started_;
    return [outcome] {
      if (!outcome->is_over) return false;
      if (!outcome->error.empty()) fail(ErrorCode::io, outcome->error);
      return true;
    };
  }

 private:
  struct Outcome {
    std::atomic<bool> is_over = false;
    std::string error;
  };

  // Messages are handed to gloo in the order in which they were started. Returns what went wrong.
  std::string carry(std::uint64_t turn, const char* verb, std::optional<std::uint32_t> rank, int tag,
                    std::span<const std::byte> bytes) {
    Lock lock(mutex_);
    while (handed_over_ != turn) changed_.wait(mutex_);
    lock.unlock();
    bool has_passed_turn = false;
    const auto pass_turn = [&] {
      const Lock again(mutex_);
      if (!std::exchange(has_passed_turn, true)) ++handed_over_;
      changed_.notify_all();
    };
    if (is_finalizing()) return pass_turn(), "Python is exiting";
    const WithGil gil;
    try {
      auto* data = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
      const nb::object memory = nb::steal(PyMemoryView_FromMemory(data, std::ssize(bytes), PyBUF_WRITE));
      const nb::object wait = link_->attr(verb)(rank ? nb::object(nb::int_(*rank)) : nb::none(), tag, memory);
      pass_turn();
      wait();
      return {};
    } catch (const std::exception& error) {
      pass_turn();
      const auto* raised = dynamic_cast<const nb::python_error*>(&error);
      return raised != nullptr ? cat("gloo: ", to_utf8(nb::str(raised->value()))) : error.what();
    }
  }

  std::shared_ptr<nb::object> link_;
  Mutex mutex_;
  Condition changed_;
  std::uint64_t started_ CKPTD_GUARDED_BY(mutex_) = 0;
  std::uint64_t handed_over_ CKPTD_GUARDED_BY(mutex_) = 0;
};

}  // namespace

std::function<Transport()> connector_of(const nb::object& connect) {
  if (connect.is_none()) return nullptr;
  return [call = share(connect)]() -> Transport {
    const WithGil gil;
    const auto link = std::make_shared<Link>((*call)());
    return {[link](std::uint32_t rank, int tag, std::span<const std::byte> bytes) {
              return link->start("send", rank, tag, bytes);
            },
            [link](std::optional<std::uint32_t> rank, int tag, std::span<std::byte> bytes) {
              return link->start("receive", rank, tag, bytes);
            }};
  };
}

}  // namespace ckptd::python
