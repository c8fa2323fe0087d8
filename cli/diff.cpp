#include <algorithm>
#include <cmath>
#include <deque>
#include <set>

#include "cli/cli.hpp"
#include "cli/progress.hpp"
#include "common/state/difference.hpp"
#include "common/state/dtype.hpp"
#include "common/state/tree.hpp"
#include "exchange/batch.hpp"

namespace ckptd::cli {
namespace {

using exchange::Batch;
using Paths = std::set<std::string>;

// The tensors that lie at or below one of `paths`, or with `within` false all others.
std::vector<std::pair<std::string, Tensor>> tensors_of(const Assembly& side, const Paths& paths,
                                                       bool within) {
  std::vector<std::pair<std::string, Tensor>> found;
  walk_tree(side.merged.tree, [&](const std::string& path, const Value& node) {
    if (!node.is(Value::Kind::tensor)) return true;
    bool below = paths.contains("") || paths.contains(path);
    for (std::size_t at = path.find('/'); !below && at != std::string::npos; at = path.find('/', at + 1))
      below = paths.contains(path.substr(0, at));
    if (below == within) found.emplace_back(path, node.as_tensor());
    return true;
  });
  return found;
}

// Reads both sides a batch at a time, so that memory stays small.
class Comparison {
 public:
  Comparison(const Assembly& a, const Assembly& b, Progress& progress)
      : sides_{&a, &b}, batches_{Batch(a), Batch(b)}, progress_(progress) {}

  List run(const Paths& paths, bool within) {
    std::map<std::string, std::deque<Tensor>> unmatched;  // keys such as 1 and "1" share a path
    for (const auto& [path, tensor] : tensors_of(*sides_[1], paths, within))
      unmatched[path].push_back(tensor);
    for (const auto& [path, tensor] : tensors_of(*sides_[0], paths, within)) {
      auto& partners = unmatched[path];
      Row& row = rows_.emplace_back(Row{path, partners.empty() ? "only in A" : ""});
      if (partners.empty()) continue;
      compare(row, {tensor, partners.front()});
      partners.pop_front();
    }
    for (const auto& [path, tensors] : unmatched)
      rows_.insert(rows_.end(), tensors.size(), {path, "only in B"});
    flush();
    List results;
    for (const Row& row : rows_) results.push_back(row.to_value());
    return results;
  }

 private:
  struct Row {
    std::string path;
    std::string note;  // why it cannot be measured
    std::uint64_t elements = 0;
    Difference difference;

    [[nodiscard]] Value to_value() const {
      if (!note.empty()) return Dict{{"path", path}, {"changed", true}, {"note", note}};
      const auto share =
          static_cast<double>(difference.changed) / static_cast<double>(std::max<std::uint64_t>(elements, 1));
      return Dict{{"path", path},
                  {"changed", difference.changed > 0},
                  {"changed_share", share},
                  {"max_difference", difference.largest},
                  {"l2_difference", std::sqrt(difference.squares)},
                  {"nan", List{difference.nans[0], difference.nans[1]}},
                  {"inf", List{difference.infinities[0], difference.infinities[1]}}};
    }
  };
  struct Pending {
    Row* row;
    DType dtype;
    std::array<std::span<const std::byte>, 2> bytes;
  };

  void compare(Row& row, const std::array<Tensor, 2>& tensors) {
    const DType dtype = tensors[0].dtype;
    if (dtype != tensors[1].dtype || tensors[0].shape != tensors[1].shape) {
      row.note = cat("was ", value_text(tensors[0]), ", is ", value_text(tensors[1]));
      return;
    }
    const std::array wholes{placeholder_of(tensors[0]).array, placeholder_of(tensors[1]).array};
    if (sides_[0]->digest(wholes[0]) == sides_[1]->digest(wholes[1]) && !sides_[0]->has_nonfinite(wholes[0]))
      return;
    const Box box = box_of(tensors[0]);
    for (std::size_t side = 0; side < 2; ++side) {
      try {
        sides_[side]->check(wholes[side], box);
      } catch (const StateMismatch& mismatch) {
        row.note = cat("not whole in ", "AB"[side], ": ", join(mismatch.differences(), "; "));
        return;
      }
    }
    row.elements = box.volume();
    for_each_slab(dtype, box, Batch::kBytes / 2, [&](const Box& slab) {
      if (!batches_[0].has_room(slab.volume() * dtype_size(dtype))) flush();
      pending_.push_back(
          {&row, dtype, {batches_[0].add(tensors[0], slab), batches_[1].add(tensors[1], slab)}});
    });
  }

  void flush() {
    for (Batch& batch : batches_) batch.read([this] { progress_.pulse(); });
    for (const auto& [row, dtype, bytes] : std::exchange(pending_, {})) row->difference.add(dtype, bytes);
  }

  std::array<const Assembly*, 2> sides_;
  std::array<Batch, 2> batches_;
  Progress& progress_;
  std::deque<Row> rows_;
  std::vector<Pending> pending_;
};

// What the ranks share is compared whole, and what each has for itself rank by rank.
List compare(Disk& disk, const Assembly& a, const Assembly& b) {
  Progress progress("comparing");
  Paths own;
  for (const Merged* merged : {&a.merged, &b.merged}) {
    own.insert(merged->withheld.begin(), merged->withheld.end());
    own.insert(merged->substituted.begin(), merged->substituted.end());
  }
  List results = Comparison(a, b, progress).run(own, false);
  const std::size_t ranks = a.parts().size();
  if (ranks != b.parts().size()) {
    for (const std::string& path : own) {
      const std::string note = cat("each rank's own, of ", ranks, " in A and ", b.parts().size(), " in B");
      results.emplace_back(Dict{{"path", path}, {"changed", true}, {"note", note}});
    }
    return results;
  }
  for (std::uint32_t rank = 0; rank < ranks && !own.empty(); ++rank) {
    const Viewer viewer{.rank = rank, .world_size = static_cast<std::uint32_t>(ranks)};
    const Assembly before(disk, {a.parts()[rank]}, viewer);
    const Assembly after(disk, {b.parts()[rank]}, viewer);
    for (Value& result : Comparison(before, after, progress).run(own, true)) {
      result["rank"] = rank;
      results.push_back(std::move(result));
    }
  }
  return results;
}

void print(const List& results) {
  std::vector<std::vector<std::string>> rows{
      {"TENSOR", "CHANGED", "SHARE", "LARGEST", "L2", "NAN (A, B)", "INF (A, B)"}};
  for (const Value& result : results) {
    const Value* rank = result.find("rank");
    const std::string name = cell(result.at("path")) + (rank != nullptr ? " on rank " + cell(*rank) : "");
    if (const Value* note = result.find("note")) {
      rows.push_back({name, cell(*note)});
      continue;
    }
    rows.push_back({name, result.at("changed").as_bool() ? "yes" : "no",
                    cat(100 * result.at("changed_share").as_real(), '%'), cell(result.at("max_difference")),
                    cell(result.at("l2_difference")), cell(result.at("nan")), cell(result.at("inf"))});
  }
  print_table(rows);
}

}  // namespace

int diff(const Arguments& arguments) {
  const auto disk = open_run(arguments.directory);
  const auto open = [&](const std::string& name) {
    return exchange::open_whole(*disk, record_of(*disk, find_checkpoint(*disk, name)));
  };
  const Assembly a = open(arguments.checkpoints[0]);
  const List results = compare(*disk, a, open(arguments.checkpoints[1]));
  arguments.json ? print_json(results) : print(results);
  return 0;
}

}  // namespace ckptd::cli
