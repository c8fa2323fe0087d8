#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "ckptd/shards.hpp"

namespace ckptd::test {

// What MPI would do with messages. One is copied when both sides have posted it, and no sooner.
class Mail {
 public:
  enum class Fate : std::uint8_t { arrives, is_garbled, fails, hangs };

  explicit Mail(std::uint32_t size) : boxes_(size) {}

  // Asked for each message that is about to arrive.
  std::function<Fate(std::uint32_t from, std::uint32_t to, int tag, std::size_t size_bytes)> intercept;

  Transport of(std::uint32_t rank) {
    return {[this, rank](std::uint32_t to, int tag, std::span<const std::byte> bytes) {
              return post(to, tag, true, {rank, {const_cast<std::byte*>(bytes.data()), bytes.size()}});
            },
            [this, rank](std::optional<std::uint32_t> from, int tag, std::span<std::byte> bytes) {
              return post(rank, tag, false, {from, bytes});
            }};
  }

  // How many messages only one side has posted.
  std::size_t pending() {
    const std::lock_guard lock(mutex_);
    std::size_t count = 0;
    for (const auto& by_tag : boxes_) {
      for (const auto& [tag, box] : by_tag) count += box.sent.size() + box.awaited.size();
    }
    return count;
  }

 private:
  struct Half {
    std::optional<std::uint32_t> from;
    std::span<std::byte> bytes;
    std::shared_ptr<std::atomic<Fate>> fate = std::make_shared<std::atomic<Fate>>(Fate::hangs);
  };
  struct Box {
    std::deque<Half> sent;
    std::deque<Half> awaited;
    std::vector<std::uint32_t> cut_off;  // a message of these ranks' hangs, and so do all after it
  };

  std::function<bool()> post(std::uint32_t to, int tag, bool sends, const Half& half) {
    const std::lock_guard lock(mutex_);
    Box& box = boxes_.at(to)[tag];
    auto& others = sends ? box.awaited : box.sent;
    const auto other = std::ranges::find_if(
        others, [&half](const Half& each) { return !each.from || !half.from || each.from == half.from; });
    if (other == others.end()) {
      (sends ? box.sent : box.awaited).push_back(half);
    } else {
      deliver(box, sends ? half : *other, sends ? *other : half, to, tag);
      others.erase(other);
    }
    return [fate = half.fate] {
      if (*fate == Fate::fails) throw std::runtime_error("the connection was reset");
      return *fate != Fate::hangs;
    };
  }

  void deliver(Box& box, const Half& sent, const Half& awaited, std::uint32_t to, int tag) const {
    if (sent.bytes.size() != awaited.bytes.size())
      throw std::logic_error("the two sides give different sizes");
    const std::uint32_t from = sent.from.value_or(0);
    if (std::ranges::count(box.cut_off, from) > 0) return;
    const Fate fate = intercept ? intercept(from, to, tag, sent.bytes.size()) : Fate::arrives;
    if (fate == Fate::hangs) return box.cut_off.push_back(from);
    if (fate != Fate::fails) std::ranges::copy(sent.bytes, awaited.bytes.begin());
    if (fate == Fate::is_garbled)
      awaited.bytes[std::min<std::size_t>(awaited.bytes.size() - 1, 24)] ^= std::byte{1};
    *sent.fate = *awaited.fate = fate;
  }

  std::mutex mutex_;
  std::vector<std::map<int, Box>> boxes_;  // by receiver and tag
};

}  // namespace ckptd::test
