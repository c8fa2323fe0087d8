#include "store/format/record.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "common/os/limits.hpp"
#include "common/state/json.hpp"
#include "store/format/files.hpp"
#include "store/format/hash.hpp"

namespace ckptd {

namespace {

std::string checksum_of(const std::vector<std::string>& manifests) {
  return manifests.size() == 1 ? manifests.front() : to_hex(hash_of(join(manifests, "")));
}

void read_share(const Value& share, Record& record) {
  record.job_size = static_cast<std::uint32_t>(natural(share.at("world_size"), limits::kRanks));
  for (const Value& rank : share.at("ranks").as_list()) {
    const std::uint64_t number = natural(rank);
    if (number >= record.job_size || (!record.job_ranks.empty() && number <= record.job_ranks.back()))
      fail(ErrorCode::corrupt, "its ranks are out of order");
    record.job_ranks.push_back(static_cast<std::uint32_t>(number));
  }
  // A summary has fewer manifests.
  if (record.job_ranks.size() < record.manifests.size()) fail(ErrorCode::corrupt, "it lists too few ranks");
}

}  // namespace

std::vector<std::string> Record::manifest_paths() const {
  std::vector<std::string> found;
  for (std::uint32_t rank = 0; rank < manifests.size(); ++rank) found.push_back(paths::manifest(id, rank));
  if (manifests.size() > 1) found.push_back(paths::shared(id));
  return found;
}

std::uint64_t parse_hex(const std::string& text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (error != std::errc{} || end != text.data() + text.size()) {
    fail(ErrorCode::corrupt, in_quotes(text), " is not a hexadecimal number");
  }
  return value;
}

std::uint64_t natural(const Value& value, std::uint64_t limit) {
  if (value.as_int() < 0 || std::cmp_greater(value.as_int(), limit)) {
    fail(ErrorCode::corrupt, value.as_int(), " is out of range");
  }
  return static_cast<std::uint64_t>(value.as_int());
}

std::string Record::serialize() const {
  List ranks;
  for (const std::string& checksum : manifests) ranks.emplace_back(Dict{{"manifest", checksum}});
  List needed;
  for (const auto& [name, size] : packs) needed.emplace_back(Dict{{"name", name}, {"bytes", size}});
  Dict fields{{"attempt", id.attempt},
              {"step", id.step},
              {"repeat", id.repeat},
              {"nonce", format_hex(nonce)},
              {"time", time},
              {"reason", reason},
              {"detail", detail},
              {"metrics", metrics_to_value(metrics)},
              {"metadata", metadata},
              {"raw_bytes", raw_bytes},
              {"written_bytes", written_bytes},
              {"validated", validated},
              {"temporary", temporary},
              {"protected", protect},
              {"healthy", healthy},
              {"ranks", std::move(ranks)},
              {"packs", std::move(needed)},
              {"shared", shared}};
  if (is_share()) {
    fields.emplace_back("share",
                        Dict{{"world_size", job_size}, {"ranks", List(job_ranks.begin(), job_ranks.end())}});
  }
  return within_limit(seal_json(std::move(fields)), limits::kRecordBytes,
                      cat("the record of its ", packs.size(), " packs"),
                      "Raise storage.max_file_size, or save from fewer ranks");
}

Record Record::parse(std::string_view text, std::string_view label) {
  Record record;
  const auto read = [&record](const Value& json) {
    record.format_version = static_cast<std::uint32_t>(json.at("format").as_int());
    record.id = {static_cast<std::uint32_t>(natural(json.at("attempt"), UINT32_MAX)),
                 static_cast<std::int64_t>(natural(json.at("step"))),
                 static_cast<std::uint32_t>(natural(json.at("repeat"), UINT32_MAX))};
    record.nonce = parse_hex(json.at("nonce").as_string());
    record.time = json.at("time").as_real();
    record.reason = json.at("reason").as_string();
    record.detail = json.at("detail").as_string();
    record.metrics = metrics_from_value(json.at("metrics"));
    record.metadata = json.at("metadata");
    record.raw_bytes = natural(json.at("raw_bytes"));
    record.written_bytes = natural(json.at("written_bytes"));
    record.validated = json.at("validated").as_bool();
    record.temporary = json.at("temporary").as_bool();
    record.protect = json.at("protected").as_bool();
    record.healthy = json.at("healthy").as_bool();
    for (const Value& rank : json.at("ranks").as_list())
      record.manifests.push_back(rank.at("manifest").as_string());
    if (record.manifests.empty()) fail(ErrorCode::corrupt, "it lists no rank");
    record.shared = json.at("shared").as_string();
    for (const Value& pack : json.at("packs").as_list()) {
      const std::string& name = pack.at("name").as_string();
      if (!pack_owner(name)) fail(ErrorCode::corrupt, in_quotes(name), " is not the name of a pack");
      record.packs[name] = natural(pack.at("bytes"));
    }
    if (const Value* share = json.find("share")) read_share(*share, record);
  };
  // Version 1 ends with a list of every tensor, which the manifests also hold.
  unseal_json(text, label, read,
              has_format_version(text, 1) ? text.rfind(R"(,"layout":)") : std::string_view::npos);
  return record;
}

std::string given_up_marker() { return seal_json({{"given_up", true}}); }

bool is_given_up_marker(std::string_view text) {
  static const std::array kMarkers{given_up_marker(), seal_json({{"given_up", true}}, 1)};
  return std::ranges::find(kMarkers, text) != kMarkers.end();
}

Record Record::summary() const {
  Record summary = *this;
  summary.manifests = {checksum_of(manifests)};
  std::set<std::optional<CheckpointId>> owners;
  std::erase_if(summary.packs,
                [&owners](const auto& pack) { return !owners.insert(pack_owner(pack.first)).second; });
  return summary;
}

CheckpointInfo Record::info(const std::string& root, const Marks& marks) const {
  std::set<CheckpointId> owners;
  for (const auto& [name, size] : packs) owners.insert(pack_owner(name).value_or(id));
  owners.erase(id);
  std::vector<std::string> bases;
  bases.reserve(owners.size());
  for (const CheckpointId& owner : owners) bases.push_back(owner.name());
  return {.step = id.step,
          .attempt = id.attempt,
          .time = time,
          .path = std::filesystem::path(root) / paths::checkpoint(id),
          .reason = reason,
          .detail = detail,
          .metrics = metrics,
          .metadata = metadata,
          .raw_bytes = raw_bytes,
          .written_bytes = written_bytes,
          .is_differential = !owners.empty(),
          .bases = std::move(bases),
          .validated = validated,
          .temporary = temporary && !marks.regular,
          .pinned = marks.pinned,
          .healthy = healthy,
          .checksum = checksum_of(manifests)};
}

}  // namespace ckptd
