#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <utility>

#include "store/commit/joint_cache.hpp"

namespace ckptd {

// One rank's place among the ranks of a joint commit that the same daemon serves. They all wait for the same
// files, so one watches the directory closely and tells the others. For the core's thread.
class Sibling {
 public:
  enum class News : std::uint8_t { none, assigned, decided };

  // The joint commits that are under way on one daemon.
  class Table;

  // `on_news` must not make or destroy a Sibling.
  Sibling(Table& table, const SnapshotHeader& header, std::function<void()> on_news);
  Sibling(const Sibling&) = delete;
  Sibling& operator=(const Sibling&) = delete;
  ~Sibling();

  // Calls the others' `on_news`, unless they have heard as much.
  void announce(News news);
  // Returns whether this one is the watcher, which it becomes if there is none.
  bool try_to_watch();
  void stop_watching();

  // With this one.
  [[nodiscard]] std::size_t count() const { return group_->second.members.size(); }
  [[nodiscard]] const std::shared_ptr<JointCache>& cache() const { return group_->second.cache; }

 private:
  struct Group {
    std::list<Sibling*> members;
    const Sibling* watcher = nullptr;
    News news = News::none;
    std::shared_ptr<JointCache> cache = std::make_shared<JointCache>();
  };
  using Groups = std::map<std::pair<std::uint64_t, CheckpointId>, Group>;  // by nonce and checkpoint

  Groups& groups_;
  Groups::iterator group_;
  std::list<Sibling*>::iterator place_;
  std::function<void()> on_news_;
};

class Sibling::Table {
  friend class Sibling;
  Groups groups_;
};

}  // namespace ckptd
