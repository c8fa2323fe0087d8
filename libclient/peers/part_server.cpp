#include "libclient/peers/part_server.hpp"

#include <algorithm>

#include "store/disk/view.hpp"
#include "store/format/files.hpp"
#include "store/format/shares.hpp"

namespace ckptd {
namespace {

constexpr std::size_t kMostAnswers = 8;
constexpr double kIdlePause_s = 0.02;
// MPI moves a message only while it is asked about it.
constexpr double kSendingPause_s = 0.0005;

}  // namespace

MessageBuffers::Buffer MessageBuffers::take(std::size_t size_bytes) {
  const auto unused =
      std::ranges::find_if(buffers_, [](const Buffer& buffer) { return buffer.use_count() == 1; });
  Buffer buffer =
      unused != buffers_.end() ? *unused : buffers_.emplace_back(std::make_shared<std::vector<std::byte>>());
  if (buffer->size() < size_bytes) buffer->resize(size_bytes);
  return buffer;
}

PartServer::PartServer(const PeerContext& context) : context_(context), task_(context.threads) {
  if (context.messenger.is_connected()) task_.start([this] { serve(); });
}

std::shared_ptr<const void> PartServer::offer(Tag tag, std::shared_ptr<const HeldPart> part) {
  const auto offered = std::make_shared<const std::shared_ptr<const HeldPart>>(std::move(part));
  Lock lock(mutex_);
  std::erase_if(parts_, [](const auto& item) { return item.second.expired(); });
  parts_[{tag, PartName::of((*offered)->contents().header)}] = offered;
  lock.unlock();
  context_.threads.wake();
  return offered;
}

void PartServer::end(const Conversation& conversation, const Task& caller) {
  Messenger& messenger = context_.messenger;
  if (!messenger.is_connected()) return;
  auto sent =
      messenger.send_note((messenger.rank() + 1) % messenger.size(), Tag::requests, encode(PeerRequest{}));
  context_.threads.wake();
  conversation.finish(std::move(sent));
  caller.wait([this] { return !task_.is_running(); });
}

void PartServer::serve() {
  Messenger& messenger = context_.messenger;
  const auto reap = [this] {
    return std::erase_if(answers_, [](Message& message) { return message.is_over(); }) > 0;
  };
  while (true) {
    const auto frame = std::make_shared<std::string>(Messenger::kFrameBytes, '\0');
    Message next = messenger.receive({}, Tag::requests, std::as_writable_bytes(std::span(*frame)), frame);
    while (answers_.size() >= kMostAnswers || !next.is_over()) {
      task_.wait([&] { return reap() || (answers_.size() < kMostAnswers && next.is_over()); }, INFINITY,
                 answers_.empty() ? kIdlePause_s : kSendingPause_s);
    }
    next.check();
    const auto request = decode<PeerRequest>(short_note_in(*frame));
    if (request.kind == PeerRequest::Kind::stop) break;
    if (request.from >= messenger.size() || request.size_bytes > PeerRequest::kMostBytes)
      throw LinkLost("another rank's request is out of range");
    answer(request);
    ++context_.progress;
  }
  task_.wait([&] { return reap(), answers_.empty(); });
}

void PartServer::answer(const PeerRequest& request) {
  using Asked = PeerRequest::Kind;
  Lock lock(mutex_);
  const auto found = parts_.find({request.tag, request.name});
  const auto offered = found != parts_.end() ? found->second.lock() : nullptr;
  lock.unlock();
  if (request.kind == Asked::chunks) return send_chunks(request, offered ? *offered : nullptr);
  if (request.kind == Asked::file_bytes) return send_file_bytes(request);
  std::string note;
  if (request.kind == Asked::contents && offered) note = encode((*offered)->contents());
  failure_in([&] {
    if (Disk* folder = request.kind == Asked::small_file ? folder_with(request) : nullptr)
      note = read_file(*folder, request.path, limits::kManifestBytes).value_or("");
  });
  for (Message& message : context_.messenger.send_note(request.from, request.tag, note))
    answers_.push_back(std::move(message));
}

void PartServer::send_chunks(const PeerRequest& request, const std::shared_ptr<const HeldPart>& part) {
  std::vector<std::size_t> chunks;
  std::uint64_t size_bytes = 0;
  for (const auto& [begin, end] : request.chunks) {
    for (std::size_t chunk = begin; part && chunk < std::min<std::size_t>(end, part->places().size());
         ++chunk)
      size_bytes += part->places()[chunks.emplace_back(chunk)].size_bytes;
  }
  const bool can_serve = !chunks.empty() && size_bytes == request.size_bytes;
  if (const auto bytes = can_serve ? part->lend(chunks) : std::span<const std::byte>(); !bytes.empty())
    return answers_.push_back(context_.messenger.send(request.from, request.tag, bytes, part));
  const auto buffer = buffers_.take(request.size_bytes);
  const auto bytes = std::span(*buffer).first(request.size_bytes);
  if (!can_serve || failure_in([&] { part->copy(chunks, bytes); })) std::ranges::fill(bytes, std::byte{0});
  answers_.push_back(context_.messenger.send(request.from, request.tag, bytes, buffer));
}

void PartServer::send_file_bytes(const PeerRequest& request) {
  const auto buffer = buffers_.take(request.size_bytes);
  const auto bytes = std::span(*buffer).first(request.size_bytes);
  std::size_t done = 0;
  failure_in([&] {
    Disk* folder = folder_with(request);
    const auto file = folder != nullptr ? folder->open(request.path, false) : nullptr;
    for (std::int64_t count = 0; file && done < bytes.size() &&
                                 (count = file->read_some(request.offset + done, bytes.subspan(done))) > 0;)
      done += static_cast<std::size_t>(count);
  });
  std::ranges::fill(bytes.subspan(done), std::byte{0});
  answers_.push_back(context_.messenger.send(request.from, request.tag, bytes, buffer));
}

Disk* PartServer::folder_with(const PeerRequest& request) {
  const PartName& name = request.name;
  if (share_.name != name || !share_.folder) {
    share_ = {name};
    for (const std::string& each : folders_of_node(*context_.disk)) {
      const auto folder = folder_of(context_.disk, each);
      std::optional<Record> record;
      failure_in([&] { record = read_record(*folder, name.id); });
      if (!record || record->nonce != name.nonce || record->ranks().first() != name.rank) continue;
      share_ = {name, folder, {paths::record(name.id)}};
      for (std::string& path : record->manifest_paths()) share_.paths.insert(std::move(path));
      for (const auto& [pack, size_bytes] : record->packs) share_.paths.insert(paths::pack(pack));
      break;
    }
  }
  return share_.paths.contains(request.path) ? share_.folder.get() : nullptr;
}

}  // namespace ckptd
