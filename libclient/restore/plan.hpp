#pragma once

#include <string>
#include <vector>

#include "ckptd/checkpointer.hpp"
#include "libclient/restore/assembly.hpp"

namespace ckptd {

struct Plan {
  // The restored tree, once the fills are done. With `into`, a node tagged kSkipped means: keep what is
  // there.
  Value state;
  std::vector<Fill> fills;
  std::vector<std::string> differences;
  std::vector<Value*> new_tensors;     // the tensors of `state` that have no memory yet
  std::vector<std::string> unclaimed;  // see `among_ranks`
  bool drops_tensors = false;          // some of `into` that may be replaced have no counterpart
};

// Decides where each tensor of the saved tree goes. It takes that tree, and changes nothing else. `into` may
// be null.
//
// Tensors, and the containers that lead to them, must match. Any other value of `into` is simply replaced.
// The tags kOpen and kExact on `into` override this. A shard in `into` gets its box of the saved tensor.
// With `among_ranks`, what only the checkpoint has may be another rank's, so it is `unclaimed`, not a
// difference.
std::unique_ptr<Plan> plan_restore(Assembly& saved, const Value* into, const RestoreOptions& options,
                                   bool among_ranks);

// The device that one rank recorded means nothing to another, and even a rank's own may change at a restart.
// So tensors that have no memory yet take a device on which this rank has others. Failing that, and with
// `or_current`, they lose their index, which stands for the current device.
void use_own_devices(Plan& plan, bool or_current);
void allocate_new_tensors(Plan& plan, const RestoreOptions& options);

// Replaces each kSkipped node of `loaded` by its counterpart in `into`.
void fill_skipped(Value& loaded, const Value& into);

}  // namespace ckptd
