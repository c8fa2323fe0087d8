// gloo tells of a message's end only to a thread that waits for it. So each has a thread from a pool, which
// also keeps the library's own from waiting for the GIL.

#include "python/native/transport.hpp"

#include <atomic>
#include <deque>

#include "common/os/fail.hpp"
#include "common/os/mutex.hpp"
#include "common/os/system.hpp"

namespace ckptd::python {
namespace {

struct Errand {
  const char* verb;
  std::optional<std::uint32_t> rank;
  int tag;
  std::span<const std::byte> bytes;
  std::atomic<bool> is_over = false;
  std::string error;
};

class Carriers : public std::enable_shared_from_this<Carriers> {
 public:
  explicit Carriers(const nb::object& link) : link_(share(link)) {}

  std::function<bool()> start(const char* verb, std::optional<std::uint32_t> rank, int tag,
                              std::span<const std::byte> bytes) {
    const std::shared_ptr<Errand> errand(new Errand{verb, rank, tag, bytes});
    const Lock lock(mutex_);
    if (waiting_.size() >= idle_) {
      start_thread([self = shared_from_this()] { self->serve(); }).detach();
      ++idle_;
    }
    waiting_.push_back(errand);
    changed_.notify_one();
    return [errand] {
      if (!errand->is_over) return false;
      if (!errand->error.empty()) fail(ErrorCode::io, errand->error);
      return true;
    };
  }

  // Each thread ends once it is idle.
  void close() {
    const Lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  // A thread keeps its Python state for good. Making one takes a lock that a forked child would never get.
  void serve() {
    if (is_finalizing()) return;
    const WithGil state;
    const WithoutGil released;
    while (const auto errand = next()) {
      carry(*errand);
      const Lock lock(mutex_);
      ++idle_;
      errand->is_over = true;
    }
  }

  // Messages reach gloo one at a time, in the order in which they were started.
  std::shared_ptr<Errand> next() {
    const Lock lock(mutex_);
    while (!is_closed_ && (waiting_.empty() || is_handing_over_)) changed_.wait(mutex_);
    if (is_closed_) return nullptr;
    is_handing_over_ = true;
    --idle_;
    auto errand = std::move(waiting_.front());
    waiting_.pop_front();
    return errand;
  }

  void carry(Errand& errand) {
    bool has_handed_over = false;
    const auto on_handed_over = [&] {
      const Lock lock(mutex_);
      if (!std::exchange(has_handed_over, true)) is_handing_over_ = false;
      if (!waiting_.empty()) changed_.notify_one();
    };
    const WithGil gil;
    try {
      auto* data = const_cast<char*>(reinterpret_cast<const char*>(errand.bytes.data()));
      const nb::object memory =
          nb::steal(PyMemoryView_FromMemory(data, std::ssize(errand.bytes), PyBUF_WRITE));
      const nb::object rank = errand.rank ? nb::object(nb::int_(*errand.rank)) : nb::none();
      const nb::object wait = link_->attr(errand.verb)(rank, errand.tag, memory);
      on_handed_over();
      wait();
    } catch (const std::exception& error) {
      on_handed_over();
      const auto* raised = dynamic_cast<const nb::python_error*>(&error);
      errand.error = raised != nullptr ? cat("gloo: ", to_utf8(nb::str(raised->value()))) : error.what();
    }
  }

  std::shared_ptr<nb::object> link_;
  Mutex mutex_;
  Condition changed_;
  std::deque<std::shared_ptr<Errand>> waiting_ CKPTD_GUARDED_BY(mutex_);
  std::size_t idle_ CKPTD_GUARDED_BY(mutex_) = 0;
  bool is_handing_over_ CKPTD_GUARDED_BY(mutex_) = false;
  bool is_closed_ CKPTD_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::function<Transport()> connector_of(const nb::object& connect) {
  if (connect.is_none()) return nullptr;
  return [call = share(connect)]() -> Transport {
    const WithGil gil;
    const auto carriers = std::make_shared<Carriers>((*call)());
    const std::shared_ptr<Carriers> link(carriers.get(), [carriers](Carriers*) { carriers->close(); });
    return {[link](std::uint32_t rank, int tag, std::span<const std::byte> bytes) {
              return link->start("send", rank, tag, bytes);
            },
            [link](std::optional<std::uint32_t> rank, int tag, std::span<std::byte> bytes) {
              return link->start("receive", rank, tag, bytes);
            }};
  };
}

}  // namespace ckptd::python
