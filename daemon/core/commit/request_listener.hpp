#pragma once

#include <set>
#include <vector>

#include "daemon/core/base/strand.hpp"
#include "daemon/core/commit/committer.hpp"
#include "store/commit/joint.hpp"

namespace ckptd {

// Acts on the other ranks' requests to persist a snapshot. If this ring holds it, it becomes owed. If the
// trainer can no longer capture it, the checkpoint is given up, so that the others stop waiting.
class RequestListener {
 public:
  explicit RequestListener(const CommitterContext& context) : context_(context), strand_(context.services) {}

  // Reads these attempts' requests in the background, unless a rank on this daemon has done so lately.
  void poll(const std::set<std::uint32_t>& attempts);
  [[nodiscard]] bool is_working() const { return strand_.is_working(); }

 private:
  void answer_all();
  bool answer(const PersistRequest& request, const std::shared_ptr<Disk>& disk);
  bool owe(const PersistRequest& request);
  [[nodiscard]] bool is_past(const CheckpointId& id) const;

  CommitterContext context_;
  std::vector<PersistRequest> answered_;
  std::shared_ptr<RequestBoard> board_;
  std::uint64_t answered_reads_ = 0;
  Strand strand_;
};

}  // namespace ckptd
