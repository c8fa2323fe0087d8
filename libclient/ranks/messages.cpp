#include "libclient/ranks/messages.hpp"

#include <algorithm>

#include "common/os/mutex.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

// The start of a note.
struct NoteHead {
  std::uint64_t size_bytes;
  Hash hash;
};
constexpr std::size_t kFirstTextBytes = Messenger::kFrameBytes - sizeof(NoteHead);

[[noreturn]] void refuse_note() { throw LinkLost("a message from another rank fails its checksum"); }

NoteHead head_of(const std::string& frame) {
  NoteHead head{};
  std::memcpy(&head, frame.data(), sizeof head);
  if (head.size_bytes > limits::kManifestBytes) refuse_note();
  return head;
}

// A failure to start shows where any other would.
template <class Start>
std::function<bool()> started(Start start) {
  try {
    return start();
  } catch (const std::exception&) {
    return [error = std::current_exception()]() -> bool { std::rethrow_exception(error); };
  }
}

}  // namespace

Message::~Message() {
  if (!pending_) return;
  // The caller's library may still use the buffer, for as long as the process lives.
  static Mutex mutex;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): going on would free memory that is in use
  static auto& abandoned = *new std::vector<std::shared_ptr<const void>>;
  const Lock lock(mutex);
  abandoned.push_back(std::move(pending_->buffer));
}

bool Message::is_over() {
  try {
    if (pending_ && failure_.empty() && pending_->is_done()) pending_.reset();
  } catch (const std::exception& error) {
    failure_ = cat("cannot reach ", rank_ ? cat("rank ", *rank_) : "the other ranks", ": ", error.what());
  }
  return !pending_ || !failure_.empty();
}

void Message::check() const {
  if (!failure_.empty()) throw LinkLost(failure_);
}

Message Messenger::send(std::uint32_t rank, Tag tag, std::span<const std::byte> bytes,
                        std::shared_ptr<const void> buffer) {
  sent_bytes_ += bytes.size();
  return {rank, started([&] { return transport_.send(rank, static_cast<int>(tag), bytes); }),
          std::move(buffer)};
}

Message Messenger::receive(std::optional<std::uint32_t> rank, Tag tag, std::span<std::byte> bytes,
                           std::shared_ptr<const void> buffer) {
  return {rank, started([&] { return transport_.receive(rank, static_cast<int>(tag), bytes); }),
          std::move(buffer)};
}

std::vector<Message> Messenger::send_note(std::uint32_t rank, Tag tag, std::string_view text) {
  const NoteHead head{text.size(), hash_of(text)};
  const auto note = std::make_shared<std::string>(reinterpret_cast<const char*>(&head), sizeof head);
  note->append(text).resize(std::max(note->size(), kFrameBytes));
  const auto bytes = std::as_bytes(std::span(*note));
  std::vector<Message> messages;
  messages.push_back(send(rank, tag, bytes.first(kFrameBytes), note));
  if (bytes.size() > kFrameBytes) messages.push_back(send(rank, tag, bytes.subspan(kFrameBytes), note));
  return messages;
}

std::string short_note_in(const std::string& frame) {
  const NoteHead head = head_of(frame);
  std::string text = frame.substr(sizeof head, head.size_bytes);
  if (hash_of(text) != head.hash) refuse_note();
  return text;
}

void Conversation::finish(Message& message) const {
  if (!message.is_over()) wait_([&message] { return message.is_over(); }, message.rank().value_or(0));
  message.check();
}

void Conversation::finish(std::vector<Message> messages) const {
  for (Message& message : messages) finish(message);
}

std::string Conversation::receive_note(std::uint32_t rank, Tag tag) const {
  const auto note = std::make_shared<std::string>(Messenger::kFrameBytes, '\0');
  const auto receive_from = [&](std::size_t offset) {
    Message message =
        messenger_.receive(rank, tag, std::as_writable_bytes(std::span(*note)).subspan(offset), note);
    finish(message);
  };
  receive_from(0);
  if (const std::uint64_t size_bytes = head_of(*note).size_bytes; size_bytes > kFirstTextBytes) {
    note->resize(sizeof(NoteHead) + size_bytes);
    receive_from(Messenger::kFrameBytes);
  }
  return short_note_in(*note);
}

std::string Conversation::combine_notes(Tag tag, const std::function<void(const std::string&)>& add,
                                        const std::function<std::string()>& sum) const {
  const std::uint32_t rank = messenger_.rank();
  std::vector<std::uint32_t> children;
  std::uint32_t distance = 1;
  for (; distance < messenger_.size() && (rank & distance) == 0; distance *= 2) {
    if (rank + distance < messenger_.size()) children.push_back(rank + distance);
  }
  for (const std::uint32_t child : children) add(receive_note(child, tag));
  std::string result = sum();
  if (rank != 0) {
    finish(messenger_.send_note(rank - distance, tag, result));
    result = receive_note(rank - distance, tag);
  }
  std::vector<std::vector<Message>> sent;
  for (auto child = children.rbegin(); child != children.rend(); ++child)
    sent.push_back(messenger_.send_note(*child, tag, result));
  for (auto& messages : sent) finish(std::move(messages));
  return result;
}

}  // namespace ckptd
