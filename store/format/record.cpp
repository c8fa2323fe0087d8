#include "store/format/record.hpp"

#include <charconv>
#include <set>

#include "common/state/json.hpp"
#include "store/format/files.hpp"
#include "store/format/hash.hpp"

namespace ckptd {

namespace {

std::string checksum_of(const std::vector<std::string>& manifests) {
  return manifests.size() == 1 ? manifests.front() : to_hex(hash_of(join(manifests, "")));
}

}  // namespace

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
  return seal_json({{"attempt", id.attempt},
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
                    {"shared", shared},
                    {"layout", layout}});
}

Record Record::parse(std::string_view text, std::string_view label) {
  Record record;
  unseal_json(text, label, [&record](const Value& json) {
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
    record.layout = json.at("layout");
    for (const Value& pack : json.at("packs").as_list()) {
      const std::string& name = pack.at("name").as_string();
      if (!pack_owner(name)) fail(ErrorCode::corrupt, in_quotes(name), " is not the name of a pack");
      record.packs[name] = natural(pack.at("bytes"));
    }
  });
  return record;
}

std::string given_up_marker() { return seal_json({{"given_up", true}}); }

Record Record::summary() const {
  Record summary = *this;
  summary.manifests = {checksum_of(manifests)};
  summary.layout = {};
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
