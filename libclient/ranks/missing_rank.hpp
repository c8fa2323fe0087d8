#pragma once

#include <string>

#include "libclient/session/session.hpp"
#include "store/disk/disk.hpp"

namespace ckptd {

// For an error's message: a sentence on a rank that has left the run, or whose node has been silent for
// `silence_s`. A reduction cannot tell which rank it lacks, but their leases can. Empty if they show none.
std::string explain_missing_rank(Disk& disk, const Session& session, std::uint32_t own_rank,
                                 double silence_s);

}  // namespace ckptd
