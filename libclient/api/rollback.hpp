#pragma once

#include "libclient/capture/timeline.hpp"
#include "libclient/capture/trouble_log.hpp"
#include "libclient/restore/restore.hpp"

namespace ckptd {

// Narrows a restore to the states that a rollback may take: those that the present one descends from, from
// before the last trouble. All ranks call it together. Throws when there has been no trouble.
void narrow_to_rollback(RestoreContext& context, const Timeline& timeline, const TroubleLog& log);

}  // namespace ckptd
