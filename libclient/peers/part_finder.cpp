#include "libclient/peers/part_finder.hpp"

#include <algorithm>

namespace ckptd {
namespace {

class PartOnOtherNode final : public HeldPart {
 public:
  PartOnOtherNode(PartClient& client, std::uint32_t server, const PartName& name)
      : HeldPart(client.contents(server, name)), client_(client), server_(server) {}

  void read(const ReadOptions& options) const override {
    auto wanted = places();
    std::erase_if(wanted, [&](const ChunkPlace& place) {
      return options.wanted && !options.wanted(place.index, place);
    });
    client_.read(server_, contents(), std::move(wanted), options.deliver);
  }

 private:
  PartClient& client_;
  std::uint32_t server_;
};

std::size_t order_of(Source source) {
  constexpr std::array kNearestFirst{Source::memory, Source::disk, Source::peer, Source::remote};
  return static_cast<std::size_t>(std::ranges::find(kNearestFirst, source) - kNearestFirst.begin());
}

}  // namespace

struct PartFinder::Wishes {
  RankSet ranks;
  std::vector<Copy> excluded;
  CKPTD_FIELDS(ranks, excluded)

  void add(const Wishes& other) {
    ranks.add(other.ranks);
    for (const Copy& copy : other.excluded) {
      if (std::ranges::find(excluded, copy) == excluded.end()) excluded.push_back(copy);
    }
  }
};

struct PartFinder::Holders {
  std::vector<Holder> all;
  CKPTD_FIELDS(all)
  void add(const Holders& other) { all.insert(all.end(), other.all.begin(), other.all.end()); }
};

PartFinder::PartFinder(const PeerContext& context, const Group& group, const Conversation& conversation,
                       PartServer& server, KnownStep step, std::function<void()> on_wait)
    : context_(context),
      group_(group),
      conversation_(conversation),
      server_(server),
      client_(context, conversation, Tag::restore),
      step_(std::move(step)),
      on_wait_(std::move(on_wait)) {
  client_.check_goes_on = [] { Group::keep_alive(); };
}

void PartFinder::locate(RankSet wanted, bool only_own) {
  const Topology& topology = context_.topology;
  has_new_exclusions_ = false;
  local_.reset();
  source_.reset();
  // Other nodes offer their parts anew, and perhaps through other ranks.
  std::erase_if(opened_, [](const auto& item) { return !item.second.is_local; });
  if (topology.nodes() == 1) return;
  group_.together([&] {
    if (only_own && !wanted.empty() && open_local(context_.rank()) != nullptr) wanted = {};
  });
  const Wishes wishes = conversation_.combine(Tag::survey, Wishes{std::move(wanted), excluded_});
  excluded_ = wishes.excluded;
  std::erase_if(opened_, [this](const auto& item) { return is_excluded(item.second.copy); });
  offered_.clear();
  holders_.clear();
  if (wishes.ranks.empty()) return;

  Holders own;
  group_.together([&] {
    list_local();
    for (auto item = local_->begin(); item != local_->end(); item = local_->upper_bound(item->first)) {
      const std::uint32_t rank = item->first;
      const bool serves =
          wishes.ranks.contains(rank) && topology.rank_for(topology.own_node(), rank) == context_.rank();
      const Opened* opened = serves ? open_local(rank) : nullptr;
      if (opened == nullptr) continue;
      offered_.push_back(server_.offer(Tag::restore, opened->part));
      own.all.push_back({opened->copy, context_.rank(), opened->is_on_disk});
      Group::keep_alive();
    }
  });
  for (const Holder& holder : conversation_.combine(Tag::survey, std::move(own)).all) {
    if (holder.server == context_.rank()) continue;
    Holder& best = holders_.try_emplace(holder.copy.rank, holder).first->second;
    if (best.is_on_disk && !holder.is_on_disk) best = holder;
  }
}

void PartFinder::list_local() {
  if (local_) return;
  const std::uint32_t node = context_.topology.own_node();
  holdings_ =
      step_.in_memory.empty() ? std::vector<protocol::Holding>() : list_holdings(context_.session, step_.id);
  std::erase_if(holdings_,
                [this](const protocol::Holding& holding) { return holding.header.nonce != step_.nonce; });
  std::ranges::stable_sort(holdings_, {}, &protocol::Holding::role);
  local_.emplace();
  for (const protocol::Holding& holding : holdings_) {
    local_->emplace(holding.header.rank,
                    Local{{holding.header.rank, node, holding.ring},
                          holding.role == protocol::Role::own ? Source::memory : Source::peer,
                          false,
                          [this, holding] { return open_holding(holding); }});
  }
  for (const std::string& name :
       context_.own_disks() ? folders_of_node(*context_.disk) : std::vector<std::string>()) {
    const auto folder = folder_of(context_.disk, name);
    std::optional<Record> record;
    failure_in([&] { record = read_record(*folder, step_.id); });  // the survey has noted any fault
    if (!record || record->nonce != step_.nonce) continue;
    const StoredParts parts(folder, *record);
    for (const std::uint32_t rank : parts.ranks().list()) {
      local_->emplace(rank, Local{{rank, node, HashBits()(hash_of(name))},
                                  name.empty() ? Source::disk : Source::peer,
                                  true,
                                  [parts, folder, rank] {
                                    return std::make_shared<DiskPart>(folder, parts.read(rank));
                                  }});
    }
  }
}

std::shared_ptr<HeldPart> PartFinder::open_holding(const protocol::Holding& holding) {
  const auto ring = map_holding(context_.session, holding);
  if (!ring) return nullptr;
  const auto part =
      MemoryPart::open(ring->first, ring->second,
                       {context_.copy_threads(), [&](ChunkTable& table) { resolve_borrowed(holding, table); },
                        context_.disk.get()});
  return part && std::ranges::none_of(part->table().refs, &ChunkRef::is_borrowed) ? part : nullptr;
}

// Any snapshot of the same step on this node may have them. Those that were dealt have their hashes, so it
// looks at these first, and hashes other chunks only if it must.
void PartFinder::resolve_borrowed(const protocol::Holding& borrower, ChunkTable& table) {
  const auto first = std::ranges::find_if(table.refs, &ChunkRef::is_borrowed);
  auto lenders = holdings_;
  if (first != table.refs.end())
    std::stable_partition(lenders.begin(), lenders.end(), [&first](const protocol::Holding& each) {
      return each.header.rank == first->offset;
    });
  for (const bool hashes : {false, true}) {
    for (const protocol::Holding& lender : lenders) {
      if (std::ranges::none_of(table.refs, &ChunkRef::is_borrowed)) return;
      const auto ring = lender.ring != borrower.ring ? map_holding(context_.session, lender) : std::nullopt;
      Snapshot snapshot;
      if (!ring || failure_in([&] { snapshot = ring->first.slot->snapshot(ring->second); })) continue;
      if (hashes) MemoryPart::examine_all(snapshot, context_.copy_threads());
      const ChunkTable& theirs = snapshot.chunks;
      const ChunkIndex index = index_by_hash(theirs);
      for (ChunkRef& ref : table.refs) {
        const auto found = ref.is_borrowed() ? index.find(ref.hash) : index.end();
        const ChunkRef* twin = found != index.end() ? &theirs.refs[found->second] : nullptr;
        if (twin == nullptr || twin->is_borrowed() || twin->size_bytes != ref.size_bytes) continue;
        ref.place = ChunkRef::Place::block;
        ref.offset = twin->offset;
        ref.block = table.number_of(theirs.blocks[twin->block]);
      }
    }
  }
}

const PartFinder::Opened* PartFinder::open_local(std::uint32_t rank) {
  if (const auto known = opened_.find(rank); known != opened_.end()) return &known->second;
  list_local();
  for (auto [item, end] = local_->equal_range(rank); item != end; ++item) {
    const auto& [copy, source, is_on_disk, open] = item->second;
    try {
      if (auto part = is_excluded(copy) ? nullptr : open())
        return &(opened_[rank] = {std::move(part), copy, source, is_on_disk, true});
    } catch (const CorruptCheckpoint& error) {
      faults_.emplace_back(error.what());
    }
    if (!is_excluded(copy)) excluded_.push_back(copy);
  }
  return nullptr;
}

const PartFinder::Opened* PartFinder::open_anywhere(std::uint32_t rank) {
  if (const auto known = opened_.find(rank); known != opened_.end()) return &known->second;
  if (const Opened* local = open_local(rank)) return local;
  Copy copy{rank, kRemote};
  try {
    const auto holder = holders_.find(rank);
    if (holder != holders_.end() && !is_excluded(holder->second.copy)) {
      copy = holder->second.copy;
      auto part = std::make_shared<PartOnOtherNode>(client_, holder->second.server,
                                                    PartName{step_.id, step_.nonce, rank});
      return &(opened_[rank] = {std::move(part), copy, Source::peer, false});
    }
    for (const KnownShare& share : step_.shares) {
      if (!share.on_remote || !share.ranks.contains(rank) || is_excluded(copy)) continue;
      RemoteParts& parts = remotes_
                               .try_emplace(*share.on_remote, *context_.disk, context_.session,
                                            *share.on_remote, step_.id, on_wait_)
                               .first->second;
      if (parts.record().nonce != step_.nonce)
        fail(ErrorCode::corrupt, "another job has replaced it on the remote");
      return &(opened_[rank] = {parts.open(rank), copy, Source::remote, true});
    }
  } catch (const CorruptCheckpoint&) {
    exclude(copy);
    throw;
  }
  return nullptr;
}

std::shared_ptr<const HeldPart> PartFinder::open(std::uint32_t rank) {
  const Opened* opened = open_anywhere(rank);
  if (opened == nullptr) return nullptr;
  return opened->part;
}

void PartFinder::read(std::uint32_t rank, const ReadOptions& options) {
  const Opened* found = open_anywhere(rank);
  if (found == nullptr) fail(ErrorCode::corrupt, "the part of rank ", rank, " is gone");
  const Opened opened = *found;
  try {
    opened.part->read(options);
  } catch (const CorruptCheckpoint&) {
    exclude(opened.copy);
    throw;
  }
  note_source(opened.source);
}

// Among other nodes, each rank starts at another, so that they do not all ask the same one for a replica.
std::uint32_t PartFinder::distance_of(std::uint32_t rank) {
  list_local();
  const auto local = local_->lower_bound(rank);
  if (local != local_->end() && local->first == rank)
    return local->second.is_on_disk ? 2 : local->second.source == Source::memory ? 0 : 1;
  const std::uint32_t turn = (rank + step_.job_size - context_.rank() % step_.job_size) % step_.job_size;
  return 3 + turn + (holders_.contains(rank) ? 0 : step_.job_size);
}

bool PartFinder::is_excluded(const Copy& copy) const {
  return std::ranges::find(excluded_, copy) != excluded_.end();
}

void PartFinder::exclude(const Copy& copy) {
  has_new_exclusions_ = has_new_exclusions_ || !is_excluded(copy);
  excluded_.push_back(copy);
  opened_.erase(copy.rank);
}

void PartFinder::note_source(Source source) {
  if (!source_ || order_of(source) > order_of(*source_)) source_ = source;
}

}  // namespace ckptd
