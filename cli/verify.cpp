#include "store/history/verify.hpp"

#include <algorithm>
#include <iostream>

#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "common/state/json.hpp"
#include "store/disk/view.hpp"
#include "store/format/shares.hpp"

namespace ckptd::cli {
namespace {

void print(const Verdict& verdict) {
  constexpr std::size_t kShown = 8;
  for (const auto& [id, damage] : verdict.damaged) {
    print_line(cat(id.name(), " is damaged"));
    for (const std::string& fault : damage.faults) print_line("  " + fault);
    std::vector<std::string> tensors(damage.tensors.begin(), damage.tensors.end());
    if (tensors.size() > kShown) {
      tensors.resize(kShown);
      tensors.push_back(cat("and ", damage.tensors.size() - kShown, " more"));
    }
    if (!tensors.empty()) print_line("  tensors: " + join(tensors, ", "));
  }
  for (const std::string& fault : verdict.other_faults) print_line(fault);
  print_line(cat(verdict.whole.size(), " checkpoints are whole and ", verdict.damaged.size(), " damaged"));
  if (!verdict.damaged.empty()) {
    print_line(
        "A restore passes over damaged checkpoints. Put their files back with `ckpt pull` or from a backup, "
        "or remove them with `ckpt rm`.");
  }
  if (!verdict.leftovers.empty()) {
    print_line(
        cat(verdict.leftovers.size(),
            " leftovers of unfinished work are harmless. The next commit or `ckpt prune` removes them."));
  }
}

Verdict verify_with_progress(Disk& disk) {
  Progress progress("verifying");
  return verify_run(disk,
                    [&progress](std::uint64_t done, std::uint64_t total) { progress.update(done, total); });
}

// A checkpoint is whole here if all that this node has of it is.
Verdict verify_node(const std::shared_ptr<Disk>& disk) {
  Verdict all;
  std::set<CheckpointId> whole;
  for (const std::string& name : folders_of_node(*disk)) {
    const auto folder = folder_of(disk, name);
    Verdict verdict = verify_with_progress(*folder);
    try {
      for (const std::string& pack : verdict.damaged_packs) mark_damaged(*folder, pack);
    } catch (const Error& error) {
      std::cerr << "ckpt: cannot note the damage, so new checkpoints may share it: " << error.what() << '\n';
    }
    whole.insert(verdict.whole.begin(), verdict.whole.end());
    for (auto& [id, damage] : verdict.damaged) {
      all.damaged[id].faults.merge(damage.faults);
      all.damaged[id].tensors.merge(damage.tensors);
    }
    all.other_faults.insert(all.other_faults.end(), verdict.other_faults.begin(), verdict.other_faults.end());
    for (const std::string& path : verdict.leftovers)
      all.leftovers.push_back(name.empty() ? path : cat(name, '/', path));
    all.needed_bytes += verdict.needed_bytes;
  }
  std::ranges::copy_if(whole, std::back_inserter(all.whole),
                       [&all](const CheckpointId& id) { return !all.damaged.contains(id); });
  return all;
}

// The ranks whose parts were not checked, since this node lacks them.
std::map<CheckpointId, RankSet> find_elsewhere(Disk& disk, const Verdict& verdict) {
  std::map<CheckpointId, RankSet> elsewhere;
  for (const CheckpointId& id : holds_shares(disk) ? verdict.whole : std::vector<CheckpointId>()) {
    const auto parts = StoredParts::find(disk, id);
    if (parts && !parts->is_complete()) elsewhere[id] = parts->ranks().missing(parts->record().size_of_job());
  }
  return elsewhere;
}

}  // namespace

int verify(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const Verdict verdict = verify_node(disk);
  const auto elsewhere = find_elsewhere(*disk, verdict);
  if (arguments.json) {
    List whole;
    List damaged;
    for (const CheckpointId& id : verdict.whole) whole.emplace_back(id.name());
    for (const auto& [id, damage] : verdict.damaged) {
      damaged.emplace_back(Dict{{"checkpoint", id.name()},
                                {"step", id.step},
                                {"faults", list_of(damage.faults)},
                                {"tensors", list_of(damage.tensors)}});
    }
    Dict unchecked;
    for (const auto& [id, ranks] : elsewhere) unchecked.emplace_back(id.name(), list_of(ranks.list()));
    print_json(Dict{{"whole", whole},
                    {"ranks_elsewhere", std::move(unchecked)},
                    {"damaged", damaged},
                    {"other_faults", list_of(verdict.other_faults)},
                    {"leftovers", list_of(verdict.leftovers)},
                    {"needed_bytes", verdict.needed_bytes}});
  } else {
    print(verdict);
    for (const auto& [id, ranks] : elsewhere)
      print_line(
          cat(id.name(), ": not checked, since other nodes have them: the parts of ", ranks.describe()));
    if (!elsewhere.empty()) print_note_on_other_nodes();
  }
  return verdict.damaged.empty() && verdict.other_faults.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
