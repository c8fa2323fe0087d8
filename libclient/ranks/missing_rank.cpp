#include "libclient/ranks/missing_rank.hpp"

#include "store/format/attempt.hpp"

namespace ckptd {

std::string explain_missing_rank(Disk& disk, const Session& session, std::uint32_t own_rank,
                                 double silence_s) {
  // The leases of other nodes' ranks are on their disks.
  if (session.new_header({}, 0).is_of_share()) return "";
  try {
    const std::string missing =
        describe_missing_rank(disk, session.attempt().number, own_rank, session.wall_s(), silence_s);
    return missing.empty() ? "" : cat("It seems that ", missing, ". Restart the job");
  } catch (const Error&) {
    return "";  // the disk is the likelier cause
  }
}

}  // namespace ckptd
