#include "libclient/peers/part_client.hpp"

#include <algorithm>
#include <deque>

#include "common/os/scope.hpp"
#include "common/state/simd.hpp"
#include "libclient/session/copy.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

// One is checked while the next arrives. The others keep the link busy while a thread waits for a processor.
constexpr std::size_t kMostUnderWay = 4;
// Under a cap, a batch takes about this long.
constexpr double kBurst_s = 0.1;

}  // namespace

PartClient::PartClient(const PeerContext& context, const Conversation& conversation, Tag tag,
                       const Task* task)
    : context_(context),
      conversation_(conversation),
      tag_(tag),
      task_(task),
      bytes_per_s_(task != nullptr ? context.config.max_rate /
                                         static_cast<double>(
                                             context.topology.ranks_of(context.topology.own_node()).size())
                                   : 0),
      batch_bytes_(bytes_per_s_ > 0
                       ? std::clamp<std::uint64_t>(static_cast<std::uint64_t>(bytes_per_s_ * kBurst_s),
                                                   kChunkBytes, PeerRequest::kMostBytes)
                       : PeerRequest::kMostBytes) {}

PeerRequest PartClient::request_for(PeerRequest::Kind kind, const PartName& name) const {
  return {kind, context_.rank(), tag_, name};
}

std::string PartClient::ask_for_note(std::uint32_t holder, const PeerRequest& request) {
  conversation_.finish(context_.messenger.send_note(holder, Tag::requests, encode(request)));
  std::string note = conversation_.receive_note(holder, tag_);
  if (!note.empty()) return note;
  fail(ErrorCode::corrupt, "rank ", holder, " no longer has the part of rank ", request.name.rank);
}

Contents PartClient::contents(std::uint32_t holder, const PartName& name) {
  Contents contents = Contents::parse(ask_for_note(holder, request_for(PeerRequest::Kind::contents, name)));
  if (PartName::of(contents.header) != name)
    fail(ErrorCode::corrupt, "rank ", holder, " has sent another part");
  return contents;
}

std::string PartClient::small_file(std::uint32_t holder, const PartName& share, const std::string& path) {
  PeerRequest request = request_for(PeerRequest::Kind::small_file, share);
  request.path = path;
  return ask_for_note(holder, request);
}

void PartClient::copy_file(std::uint32_t holder, const PartName& share, const std::string& path,
                           std::uint64_t size_bytes, File& to) {
  std::uint64_t offset = 0;
  pull(holder, [&]() -> std::optional<Batch> {
    if (offset == size_bytes) return std::nullopt;
    Batch batch{request_for(PeerRequest::Kind::file_bytes, share)};
    batch.request.path = path;
    batch.request.offset = offset;
    batch.request.size_bytes = std::min(batch_bytes_, size_bytes - offset);
    batch.use = [&to, begin = offset](std::span<const std::byte> bytes) { write_all(to, begin, bytes); };
    offset += batch.request.size_bytes;
    return batch;
  });
}

void PartClient::read(std::uint32_t holder, const Contents& contents, std::vector<ChunkPlace> places,
                      const Deliver& deliver) {
  read_chunks_of(holder, contents, std::move(places), nullptr, deliver);
}

void PartClient::read_into(std::uint32_t holder, const Contents& contents, std::vector<ChunkPlace> places,
                           const ChunkTable& table) {
  read_chunks_of(holder, contents, std::move(places), &table,
                 [&table](const ChunkPlace& place, std::span<const std::byte> bytes) {
                   if (std::byte* to = table.bytes_of(place.index).data(); to != bytes.data())
                     copy_bytes(to, bytes);
                 });
  simd::stream_fence();
}

void PartClient::read_chunks_of(std::uint32_t holder, const Contents& contents,
                                std::vector<ChunkPlace> places, const ChunkTable* table,
                                const Deliver& deliver) {
  // A ring has its whole chunks side by side, so those mostly need no copying on either side.
  std::stable_partition(places.begin(), places.end(),
                        [](const ChunkPlace& place) { return place.size_bytes == kChunkBytes; });
  const std::string where = cat("on the node of rank ", holder);
  std::span<const ChunkPlace> left = places;
  pull(holder, [&]() -> std::optional<Batch> {
    if (left.empty()) return std::nullopt;
    Batch batch{request_for(PeerRequest::Kind::chunks, PartName::of(contents.header))};
    auto& ranges = batch.request.chunks;
    std::vector<std::size_t> chunks;
    for (const ChunkPlace& place : left) {
      if (batch.request.size_bytes + place.size_bytes > batch_bytes_ ||
          ranges.size() == PeerRequest::kMostRanges)
        break;
      const auto index = static_cast<std::uint32_t>(chunks.emplace_back(place.index));
      if (ranges.empty() || ranges.back().end != index) ranges.push_back({index, index});
      ++ranges.back().end;
      batch.request.size_bytes += place.size_bytes;
    }
    if (table != nullptr) {
      batch.place = adjacent_bytes(*table, chunks);
      batch.block = table->blocks[table->refs[chunks[0]].block];
    }
    batch.use = [&, asked = left.first(chunks.size())](std::span<const std::byte> bytes) {
      for (const ChunkPlace& place : asked) {
        check_chunk(contents, place, bytes.first(place.size_bytes), where);
        deliver(place, bytes.first(place.size_bytes));
        bytes = bytes.subspan(place.size_bytes);
      }
    };
    left = left.subspan(chunks.size());
    return batch;
  });
}

void PartClient::keep_to_rate(std::uint64_t size_bytes) {
  if (bytes_per_s_ == 0) return;
  const double now_s = context_.threads.now_s();
  if (now_s < may_ask_at_s_) task_->wait([] { return false; }, may_ask_at_s_ - now_s, kBurst_s);
  may_ask_at_s_ = std::max(may_ask_at_s_, now_s) + static_cast<double>(size_bytes) / bytes_per_s_;
}

void PartClient::pull(std::uint32_t holder, const std::function<std::optional<Batch>()>& next) {
  struct UnderWay {
    Batch batch;
    std::shared_ptr<const void> buffer;
    Message answer;
    std::vector<Message> request;
  };
  std::deque<UnderWay> under_way;
  // An answer that is abandoned may still arrive, so no other chunk may be put there.
  const AtScopeExit spoil([&under_way] {
    for (const UnderWay& each : under_way) {
      if (auto* segment = dynamic_cast<Segment*>(each.batch.block.get())) segment->spoil();
    }
  });
  // After an Error it only takes the answers that are on their way, so that the next call starts clean.
  std::optional<protocol::Failure> failure;
  for (bool has_more = true; has_more || !under_way.empty();) {
    while (has_more && under_way.size() < kMostUnderWay) {
      if (!failure) failure = failure_in(check_goes_on);
      auto batch = failure ? std::nullopt : next();
      has_more = batch.has_value();
      if (!batch) break;
      keep_to_rate(batch->request.size_bytes);
      std::shared_ptr<const void> buffer = batch->block;
      if (batch->place.empty()) {
        const auto taken = buffers_.take(batch->request.size_bytes);
        batch->place = std::span(*taken).first(batch->request.size_bytes);
        batch->block.reset();
        buffer = taken;
      }
      Message answer = context_.messenger.receive(holder, tag_, batch->place, buffer);
      auto request = context_.messenger.send_note(holder, Tag::requests, encode(batch->request));
      under_way.push_back({std::move(*batch), std::move(buffer), std::move(answer), std::move(request)});
    }
    if (under_way.empty()) break;
    UnderWay& first = under_way.front();
    conversation_.finish(std::move(first.request));
    conversation_.finish(first.answer);
    ++context_.progress;
    if (!failure) failure = failure_in([&first] { first.batch.use(first.batch.place); });
    under_way.pop_front();
  }
  if (failure) throw_error(failure->code, failure->message);
}

}  // namespace ckptd
