#pragma once

// Keeps a restore that falls back from leaving two steps in the caller's tensors.
//
// Damage shows only as chunks are read, and they are read straight into those tensors. That is harmless if
// the checkpoint that is taken instead overwrites the same ones. Where it would not, the chunks are checked
// first, at the price of reading them twice.

#include <span>

#include "libclient/restore/plan.hpp"
#include "libclient/restore/snapshot_source.hpp"

namespace ckptd {

// Whether the fills write to each of the tensors that `earlier` wrote to.
bool overwrites_all(std::span<const Fill> fills, std::span<const Fill> earlier);

// A plan that has no new tensors yet, and what it was made from.
struct PlannedRestore {
  const RestoreContext& context;
  const Value& into;
  const RestoreOptions& options;
  const OpenedSnapshot& opened;
  const Plan& plan;
  bool has_all_parts;
};

// Whether this rank should check the chunks first, given the candidates that would be tried after this one.
// It reads the manifests of the first few. It also says yes where checking costs less than that.
bool should_check_first(const PlannedRestore& restore, std::span<const CheckpointId> fallbacks);

}  // namespace ckptd
