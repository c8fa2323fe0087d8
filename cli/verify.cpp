#include "store/history/verify.hpp"

#include <iostream>

#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "common/state/json.hpp"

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

}  // namespace

int verify(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const Verdict verdict = verify_with_progress(*disk);
  try {
    for (const std::string& pack : verdict.damaged_packs) mark_damaged(*disk, pack);
  } catch (const Error& error) {
    std::cerr << "ckpt: cannot note the damage, so new checkpoints may share it: " << error.what() << '\n';
  }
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
    print_json(Dict{{"whole", whole},
                    {"damaged", damaged},
                    {"other_faults", list_of(verdict.other_faults)},
                    {"leftovers", list_of(verdict.leftovers)},
                    {"needed_bytes", verdict.needed_bytes}});
  } else {
    print(verdict);
  }
  return verdict.damaged.empty() && verdict.other_faults.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
