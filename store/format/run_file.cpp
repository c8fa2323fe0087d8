#include "store/format/run_file.hpp"

#include "common/os/system.hpp"
#include "store/format/files.hpp"

namespace ckptd {
namespace {

std::string new_uuid() {
  const std::string high = format_hex((random_u64() & ~0xf000ULL) | 0x4000);
  const std::string low = format_hex(random_u64() >> 2 | 1ULL << 63);
  return cat(high.substr(0, 8), '-', high.substr(8, 4), '-', high.substr(12), '-', low.substr(0, 4), '-',
             low.substr(4));
}

List troubles_to_value(const Troubles& troubles) {
  List list;
  for (const auto& [cause, step, from, until, rolled_back_to] : troubles.list) {
    list.emplace_back(Dict{{"alarm", alarm_name(cause)},
                           {"step", step},
                           {"from", from.name()},
                           {"until", until.name()},
                           {"rolled_back_to", optional_id_to_value(rolled_back_to)}});
  }
  return list;
}

Troubles troubles_from(const List& list) {
  Troubles troubles;
  for (const Value& item : list) {
    const auto id = [&item](const char* key) {
      return optional_id_from(item.at(key)).value_or(CheckpointId{});
    };
    troubles.list.push_back({alarm_named(item.at("alarm").as_string()), item.at("step").as_int(), id("from"),
                             id("until"), optional_id_from(item.at("rolled_back_to"))});
  }
  troubles.validate();
  return troubles;
}

}  // namespace

Troubles read_troubles(Disk& disk) {
  try {
    return RunFile::read(disk).value_or(RunFile{}).troubles;
  } catch (const CorruptCheckpoint&) {
    return {};
  }
}

Value optional_id_to_value(const std::optional<CheckpointId>& id) { return id ? Value(id->name()) : Value(); }

std::optional<CheckpointId> optional_id_from(const Value& value) {
  return value.is(Value::Kind::none) ? std::nullopt : CheckpointId::parse(value.as_string());
}

std::string RunFile::serialize() const {
  return seal_json({{"id", id},
                    {"uuid", uuid},
                    {"created", created},
                    {"settings", settings},
                    {"retention", Dict{{"keep_last", retention.keep_last},
                                       {"keep_every", retention.keep_every},
                                       {"keep_best", retention.keep_best},
                                       {"keep_protected", retention.keep_protected},
                                       {"max_bytes", retention.max_bytes},
                                       {"metric", retention.ranking.metric},
                                       {"maximize", retention.ranking.maximize}}},
                    {"finished_at", optional_id_to_value(finished_at)},
                    {"copied_from", List(copied_from.begin(), copied_from.end())},
                    {"troubles", troubles_to_value(troubles)}});
}

RunFile RunFile::parse(std::string_view text, std::string_view label) {
  RunFile run;
  unseal_json(text, label, [&run](const Value& json) {
    run.id = json.at("id").as_string();
    run.uuid = json.at("uuid").as_string();
    run.created = json.at("created").as_real();
    run.settings = json.at("settings");
    const Value& kept = json.at("retention");
    run.retention = {
        natural(kept.at("keep_last")), natural(kept.at("keep_every")),
        natural(kept.at("keep_best")), natural(kept.at("keep_protected")),
        natural(kept.at("max_bytes")), {kept.at("metric").as_string(), kept.at("maximize").as_bool()}};
    run.finished_at = optional_id_from(json.at("finished_at"));
    if (const Value* origins = json.find("copied_from")) {
      for (const Value& origin : origins->as_list()) run.copied_from.push_back(origin.as_string());
    }
    if (const Value* listed = json.find("troubles")) run.troubles = troubles_from(listed->as_list());
  });
  return run;
}

std::optional<RunFile> RunFile::read(Disk& disk) {
  const auto text = read_file(disk, paths::kRun, limits::kRecordBytes);
  if (!text) return std::nullopt;
  try {
    return parse(*text, disk.label(paths::kRun));
  } catch (const CorruptCheckpoint& error) {
    fail(ErrorCode::corrupt, error.what(),
         ". It was edited, damaged or written by another program. Move it away: the checkpoints do not need "
         "it");
  }
}

RunFile RunFile::read_or_create(Disk& disk, const std::string& id, const Retention& retention, double now,
                                const std::string& uuid) {
  auto run = read(disk);
  for (const char* directory : {paths::kAttempts, paths::kCheckpoints, paths::kPacks})
    disk.make_directory(directory);
  disk.sync_directory(".");
  while (!run) {
    disk.sync_directory("..");
    publish_file(disk, paths::kRun,
                 RunFile{id, uuid.empty() ? new_uuid() : uuid, now, {}, retention, {}}.serialize());
    run = read(disk);
  }
  if (uuid.empty() || run->uuid == uuid) return *run;
  if (holds_checkpoints(disk)) {
    fail(ErrorCode::invalid_argument, in_quotes(disk.root()),
         " holds another run than the other nodes' directories: its UUID is ", printable(run->uuid), ", not ",
         printable(uuid), ". Move it away, or give this node another directory");
  }
  run->uuid = uuid;
  run->write(disk);
  return *run;
}

RunFile RunFile::for_copy(const std::string& new_id, double now) const {
  RunFile copy{new_id, new_uuid(), now, settings, retention, finished_at, copied_from, troubles};
  if (!uuid.empty()) copy.copied_from.insert(copy.copied_from.begin(), uuid);
  return copy;
}

void RunFile::write(Disk& disk) const { replace_file(disk, paths::kRun, serialize()); }

}  // namespace ckptd
