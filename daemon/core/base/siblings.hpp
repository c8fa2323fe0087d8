#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "store/commit/joint.hpp"

namespace ckptd {

// One rank's place among the ranks of a joint commit that the same daemon serves. They all wait for the same
// files, so one watches the directory closely and tells the others. For the core's thread.
class Sibling {
 public:
  enum class News : std::uint8_t { none, assigned, decided };

  // What the ranks on one daemon share.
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

// The persist requests of some attempts, as one of a job's ranks last read them for all on its daemon.
struct RequestBoard {
  double polled_at_s = 0;  // when that read began
  std::uint64_t reads = 0;
  std::vector<PersistRequest> requests;
};

class Sibling::Table {
 public:
  // `nonce` is that of the job's current attempt. The board lasts while a rank holds it.
  std::shared_ptr<RequestBoard> board_of(std::uint64_t nonce, const std::set<std::uint32_t>& attempts);

 private:
  friend class Sibling;
  Groups groups_;
  std::map<std::pair<std::uint64_t, std::set<std::uint32_t>>, std::weak_ptr<RequestBoard>> boards_;
};

}  // namespace ckptd
