#pragma once

// Which of a state's tensors an export writes, and under which names.

#include <string>
#include <vector>

#include "libclient/restore/merge.hpp"

namespace ckptd::exchange {

struct Selected {
  std::string name;
  std::string path;
  Tensor tensor;  // a node of the merged tree
};

struct LeftOut {
  std::string path;
  std::string what;
};

struct Selection {
  std::vector<Selected> tensors;  // never empty
  std::vector<LeftOut> left_out;
  std::vector<std::string> notes;  // for the user
  std::string tag;                 // of the container below which the names start
};

// A name is the tensor's path below the innermost container that holds all `keys`. With `as_model` the keys
// default to the model, levels are joined with dots, and the names of PyTorch's wrappers are dropped.
Selection select_tensors(const Merged& merged, std::vector<std::string> keys, bool as_model);

void require_distinct_names(const Selection& selection);

}  // namespace ckptd::exchange
