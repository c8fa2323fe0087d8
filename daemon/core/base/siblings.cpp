#include "daemon/core/base/siblings.hpp"

namespace ckptd {

Sibling::Sibling(Table& table, const SnapshotHeader& header, std::function<void()> on_news)
    : groups_(table.groups_),
      group_(groups_.try_emplace({header.nonce, header.id}).first),
      place_(group_->second.members.insert(group_->second.members.end(), this)),
      on_news_(std::move(on_news)) {}

Sibling::~Sibling() {
  stop_watching();
  group_->second.members.erase(place_);
  if (group_->second.members.empty()) groups_.erase(group_);
}

void Sibling::announce(News news) {
  Group& group = group_->second;
  if (news <= group.news) return;
  group.news = news;
  for (const Sibling* member : group.members) {
    if (member != this) member->on_news_();
  }
}

bool Sibling::try_to_watch() {
  const Sibling*& watcher = group_->second.watcher;
  if (watcher == nullptr) watcher = this;
  return watcher == this;
}

void Sibling::stop_watching() {
  if (group_->second.watcher == this) group_->second.watcher = nullptr;
}

std::shared_ptr<RequestBoard> Sibling::Table::board_of(std::uint64_t nonce,
                                                       const std::set<std::uint32_t>& attempts) {
  if (const auto found = boards_.find({nonce, attempts}); found != boards_.end()) {
    if (auto board = found->second.lock()) return board;
  }
  std::erase_if(boards_, [](const auto& item) { return item.second.expired(); });
  auto board = std::make_shared<RequestBoard>();
  boards_[{nonce, attempts}] = board;
  return board;
}

}  // namespace ckptd
