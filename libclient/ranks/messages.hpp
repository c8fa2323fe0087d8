#pragma once

// Messages from one rank to another, over the job's own transport.

#include <atomic>
#include <memory>

#include "ckptd/shards.hpp"
#include "common/os/wire.hpp"

namespace ckptd {

// Each conversation has its own, so that they may go on side by side.
enum class Tag : std::uint8_t { requests, rounds, offers, copies, survey, restore, rebuild };

// The transport has failed, or has delivered something else than was sent. Nothing more can be said over it.
class LinkLost : public Error {
 public:
  explicit LinkLost(const std::string& message) : Error(ErrorCode::io, message) {}
};

// A message that is on its way in or out.
class Message {
 public:
  Message(std::optional<std::uint32_t> rank, std::function<bool()> is_done,
          std::shared_ptr<const void> buffer)
      : rank_(rank), pending_(std::make_unique<Pending>(Pending{std::move(is_done), std::move(buffer)})) {}
  Message(Message&& other) noexcept = default;
  Message& operator=(Message&& other) = delete;
  ~Message();

  // Whether it has arrived or failed. It never throws.
  bool is_over();
  // Throws LinkLost if it has failed.
  void check() const;
  [[nodiscard]] std::optional<std::uint32_t> rank() const { return rank_; }

 private:
  struct Pending {
    std::function<bool()> is_done;
    std::shared_ptr<const void> buffer;
  };
  std::optional<std::uint32_t> rank_;
  std::unique_ptr<Pending> pending_;
  std::string failure_;
};

// Threads may share it.
class Messenger {
 public:
  // A note of any length starts with a message of this size.
  static constexpr std::size_t kFrameBytes = 4096;

  Messenger(std::uint32_t rank, std::uint32_t size, Transport transport)
      : rank_(rank), size_(size), transport_(std::move(transport)) {}

  [[nodiscard]] std::uint32_t rank() const { return rank_; }
  [[nodiscard]] std::uint32_t size() const { return size_; }
  [[nodiscard]] bool is_connected() const { return static_cast<bool>(transport_.send); }
  [[nodiscard]] std::uint64_t sent_bytes() const { return sent_bytes_; }

  // `buffer` keeps the bytes alive: for good, if the message is destroyed before it is over.
  Message send(std::uint32_t rank, Tag tag, std::span<const std::byte> bytes,
               std::shared_ptr<const void> buffer);
  Message receive(std::optional<std::uint32_t> rank, Tag tag, std::span<std::byte> bytes,
                  std::shared_ptr<const void> buffer);
  // With its length and its checksum.
  std::vector<Message> send_note(std::uint32_t rank, Tag tag, std::string_view text);

 private:
  std::uint32_t rank_;
  std::uint32_t size_;
  Transport transport_;
  std::atomic<std::uint64_t> sent_bytes_ = 0;
};

// The text of a note that fits its first message. Throws LinkLost.
std::string short_note_in(const std::string& frame);

// One thread's way to wait for other ranks.
class Conversation {
 public:
  // Returns once `is_over`, or throws.
  using Wait = std::function<void(const std::function<bool()>& is_over, std::uint32_t rank)>;

  Conversation(Messenger& messenger, Wait wait) : messenger_(messenger), wait_(std::move(wait)) {}

  [[nodiscard]] Messenger& messenger() const { return messenger_; }
  void finish(Message& message) const;
  void finish(std::vector<Message> messages) const;
  [[nodiscard]] std::string receive_note(std::uint32_t rank, Tag tag) const;

  // All ranks call it together, and get what `add` makes of their values. The values meet along a tree, so
  // a rank's work grows only with the logarithm of their number.
  template <class T>
  T combine(Tag tag, T value) const {
    if (messenger_.size() == 1) return value;
    return decode<T>(combine_notes(
        tag, [&value](const std::string& note) { value.add(decode<T>(note)); },
        [&value] { return encode(value); }));
  }

 private:
  std::string combine_notes(Tag tag, const std::function<void(const std::string&)>& add,
                            const std::function<std::string()>& sum) const;

  Messenger& messenger_;
  Wait wait_;
};

}  // namespace ckptd
