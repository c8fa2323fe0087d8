#pragma once

#include <map>
#include <memory>

#include "daemon/core/node/run_table.hpp"

namespace ckptd {

// Brings together the ranks of one job on this node, so that they hold their replicas only once.
class Neighbours {
 public:
  explicit Neighbours(const RunTable& runs) : runs_(runs) {}

  // Answers a TakeSeat. All of the job's ranks have opened the run by then.
  void seat(Run& run, const Reply& reply);
  void lend(const Run& borrower, const protocol::Borrow& request, const Reply& reply) const;
  [[nodiscard]] protocol::Holdings list(const Run& asker, const protocol::ListHoldings& request) const;
  void forget(const Run& asker, const protocol::Forget& request) const;

 private:
  const RunTable& runs_;
  // By the attempt's nonce and the ranks, so that all who share a board agree on who sits where.
  std::map<std::pair<std::uint64_t, std::vector<std::uint32_t>>, std::weak_ptr<SharedMemory>> boards_;
};

}  // namespace ckptd
