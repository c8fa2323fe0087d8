#pragma once

#include <string>
#include <vector>

#include "ckptd/checkpointer.hpp"
#include "libclient/copy.hpp"

namespace ckptd {

struct Plan {
  // The restored tree, once the fills are done. With `into`, a node tagged kSkipped means: keep what is
  // there.
  Value state;
  std::vector<Fill> fills;
  std::vector<std::string> differences;
};

// Decides where each tensor of a snapshot goes, and changes nothing. `into` may be null.
// Throws StateMismatch, when strict, before it allocates anything.
//
// Tensors, and the containers that lead to them, must match. Any other value of `into` is simply replaced.
// The tags kOpen and kExact on `into` override this.
Plan plan_restore(const Description& description, const Value* into, const RestoreOptions& options);

// Replaces each kSkipped node of `loaded` by its counterpart in `into`.
void fill_skipped(Value& loaded, const Value& into);

}  // namespace ckptd
