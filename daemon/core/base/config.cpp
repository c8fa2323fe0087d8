#include "daemon/core/base/config.hpp"

#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <numeric>

#include "common/os/system.hpp"
#include "daemon/core/base/units.hpp"

namespace ckptd {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string place(std::string_view file, const toml::source_region& source) {
  return file.empty() ? "config: " : cat(printable(file), ", line ", source.begin.line, ": ");
}

// One key's value, read as the type that the key needs.
struct Setting {
  const toml::node& node;
  std::string key;
  std::string_view file;

  [[noreturn]] void refuse(std::string_view why) const {
    fail(ErrorCode::invalid_argument, place(file, node.source()), printable(key), " ", why);
  }
  [[noreturn]] void expected(std::string_view what) const {
    std::ostringstream found;
    node.visit([&found](const auto& value) { found << value; });
    const std::string text = word();
    const bool is_bare = text == "true" || text == "false" ||
                         (!text.empty() && text.find_first_not_of("0123456789._") == std::string::npos);
    refuse(
        cat("must be ", what, ", not ", is_bare ? "the text " : "", printable(shortened(found.str(), 80))));
  }
  [[nodiscard]] std::string word() const { return folded(node.value_or(std::string_view())); }

  [[nodiscard]] bool flag() const {
    if (!node.is_boolean()) expected("true or false");
    return node.value_or(false);
  }
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most = INT64_MAX,
                                     std::string_view zero = {}) const {
    if (!zero.empty() && word() == zero) return 0;
    const auto value = node.is_number() ? node.value<std::int64_t>() : std::nullopt;
    if (!value || *value < least || *value > most) {
      expected(cat("a whole number ",
                   most == INT64_MAX ? cat("of at least ", least) : cat("from ", least, " to ", most),
                   zero.empty() ? "" : ", or " + in_quotes(zero)));
    }
    return *value;
  }
  [[nodiscard]] double positive() const {
    if (!node.is_number() || !(node.value_or(0.0) > 0)) expected("a number above 0");
    return node.value_or(0.0);
  }
  [[nodiscard]] double share() const {
    const auto value = node.is_number() ? node.value<double>() : parse_percentage(word());
    if (!value || !(*value >= 0 && *value <= 1)) expected(R"(a share from 0 to 1, such as 0.1 or "10%")");
    return *value;
  }
  [[nodiscard]] double seconds(std::string_view or_else = "") const {
    const auto value = parse_seconds(word());
    if (!value || *value <= 0 || *value > 1e9)
      expected(cat(R"(a time with its unit, such as "90s" or "10m")", or_else));
    return *value;
  }
  [[nodiscard]] std::uint64_t bytes(std::uint64_t least, std::string_view or_else = "") const {
    std::string text = word();
    if (key.ends_with("rate") && text.ends_with("/s")) text.resize(text.size() - 2);
    const auto value = node.is_number() ? node.value<double>() : parse_bytes(text);
    if (!value || !(*value >= static_cast<double>(least) && *value < 1e18)) {
      expected(cat("a size of at least ", format_bytes(least), R"(, such as "1GiB")", or_else));
    }
    return static_cast<std::uint64_t>(*value);
  }
  [[nodiscard]] std::uint64_t bytes_or_off(std::uint64_t least) const {
    return word() == "off" ? 0 : bytes(least, R"(, or "off")");
  }

  // The position of the value among `choices`.
  template <class T>
  [[nodiscard]] T choice(const std::vector<std::string_view>& choices) const {
    const auto found = std::find(choices.begin(), choices.end(), word());
    if (found != choices.end()) return static_cast<T>(found - choices.begin());
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto name : choices) names.push_back(in_quotes(name));
    expected(cat("one of ", join(names, ", ")));
  }

  struct Key {
    std::string name;
    std::function<void(const Setting&)> read;
    std::function<Value()> show;  // as a file would spell it, or none when it does not apply
  };
  using Keys = std::vector<Key>;

  // Hands each key of a table to its reader. A reader's name may have dots, to reach into inner tables.
  void read_table(const Keys& readers, const std::string& prefix = "") const {
    if (!node.is_table()) expected("a table");
    for (const auto& [name, value] : *node.as_table()) {
      const std::string path = cat(prefix, name.str());
      const Setting inner{value, cat(key, key.empty() ? "" : ".", name.str()), file};
      const auto reader =
          std::find_if(readers.begin(), readers.end(), [&](const auto& r) { return r.name == path; });
      if (reader != readers.end()) {
        reader->read(inner);
      } else if (std::any_of(readers.begin(), readers.end(),
                             [&](const auto& r) { return r.name.starts_with(path + '.'); })) {
        inner.read_table(readers, path + '.');
      } else {
        inner.refuse(cat("is not a known key. Did you mean ", nearest(readers, path, value.is_table()), "?"));
      }
    }
  }

  // A key that is right but for its table counts as near. Of equals, the first wins.
  static std::string nearest(const Keys& readers, const std::string& path, bool is_table) {
    const auto leaf = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
    std::pair<std::size_t, std::string> best{SIZE_MAX, ""};
    for (const auto& reader : readers) {
      const std::string name = is_table ? reader.name.substr(0, reader.name.find('.')) : reader.name;
      const auto distance =
          std::min(edit_distance(path, name), 2 * edit_distance(leaf(path), leaf(name)) + 1);
      if (distance < best.first) best = {distance, name};
    }
    return best.second;
  }
};

Schedule read_schedule(const Setting& setting) {
  if (!setting.node.is_array())
    setting.expected("a list such as [{ every = 100, until = 1000 }, { every = 1000 }]");
  Schedule schedule{{}};
  for (const toml::node& item : *setting.node.as_array()) {
    const Setting entry{item, setting.key, setting.file};
    Stage stage{-1};
    entry.read_table({{"every", [&](const Setting& s) { stage.every = s.integer(0); }},
                      {"until", [&](const Setting& s) { stage.until = s.integer(1); }}});
    if (stage.every < 0) entry.refuse("has a stage without `every`");
    if (!schedule.stages.empty() && stage.until <= schedule.stages.back().until) {
      entry.refuse("has a stage that can never apply: each `until` must be above the one before");
    }
    schedule.stages.push_back(stage);
  }
  return schedule;
}

void read_best(const Setting& setting, Retention& retention) {
  retention.keep_best = 1;
  setting.read_table({{"metric",
                       [&](const Setting& s) {
                         if (!s.node.is_string()) s.expected("a metric's name");
                         retention.ranking.metric = s.node.value_or(std::string());
                       }},
                      {"mode",
                       [&](const Setting& s) {
                         retention.ranking.maximize = s.choice<int>({"min", "max"}) == 1;
                       }},
                      {"count", [&](const Setting& s) { retention.keep_best = s.integer(0); }}});
}

void read_interval(const Setting& setting, IntervalConfig& interval) {
  using Mode = IntervalConfig::Mode;
  const std::string word = setting.word();
  interval.mode = word == "auto" ? Mode::automatic : word == "off" ? Mode::off : Mode::fixed;
  if (interval.mode == Mode::fixed) interval.fixed_s = setting.seconds(R"(, or "auto" or "off")");
}

void read_budget(const Setting& setting, Config::Daemon& daemon) {
  const bool relative = setting.word().ends_with('%');
  daemon.memory_bytes = relative ? 0 : setting.bytes(kMiB, R"(, or a share such as "50%")");
  if (relative) daemon.memory_share = setting.share();
}

// A relative path would be looked for in the run's directory, where the command starts.
std::vector<std::string> read_command(const Setting& setting) {
  constexpr std::string_view kForm =
      R"(a list of arguments, which no shell reads, such as ["notify", "{step}"])";
  if (!setting.node.is_array()) setting.expected(kForm);
  std::vector<std::string> command;
  for (const toml::node& item : *setting.node.as_array()) {
    if (!item.is_string()) setting.expected(cat(kForm, ", each in quotes"));
    if (command.emplace_back(item.value_or(std::string())).find('\0') != std::string::npos)
      setting.refuse("has an argument with a NUL character. Remove it");
  }
  if (!command.empty() &&
      (command[0].empty() || (command[0][0] != '/' && command[0].find('/') != std::string::npos))) {
    setting.refuse(cat("starts with ", in_quotes(command[0]),
                       ". Give the program's absolute path, or a name on the daemon's PATH"));
  }
  return command;
}

// No message quotes it, since it may hold credentials.
std::string read_url(const Setting& setting) {
  if (!setting.node.is_string()) setting.refuse(R"(must be text such as "s3:bucket/prefix", or "off")");
  std::string url = setting.node.value_or(std::string());
  if (url.empty() || setting.word() == "off") return {};
  if (const std::string fault = remote::url_fault(url); !fault.empty()) setting.refuse(fault);
  return url;
}

// The daemon's working directory is not the trainer's.
std::string read_path(const Setting& setting, bool or_name) {
  std::string path = setting.node.value_or(std::string());
  const bool is_name = or_name && !path.empty() && path.find('/') == std::string::npos;
  if ((!path.starts_with('/') && !is_name) || path.find('\0') != std::string::npos)
    setting.expected(or_name ? "an absolute path, or a name on the daemon's PATH"
                             : R"(an absolute path, or "auto")");
  return path;
}

using S = const Setting&;
using Key = Setting::Key;

Key flag_key(std::string name, bool& value) {
  return {std::move(name), [&value](S s) { value = s.flag(); }, [&value] { return Value(value); }};
}

Key time_key(std::string name, double& value_s) {
  return {std::move(name), [&value_s](S s) { value_s = s.seconds(); },
          [&value_s] { return Value(spell_seconds(value_s)); }};
}

Key share_key(std::string name, double& value) {
  return {std::move(name), [&value](S s) { value = s.share(); },
          [&value] { return Value(spell_percentage(value)); }};
}

Key factor_key(std::string name, double& value) {
  return {std::move(name), [&value](S s) { value = s.positive(); }, [&value] { return Value(value); }};
}

// `zero` is the word, if any, that stands for 0.
template <class T>
Key count_key(std::string name, T& value, std::int64_t least, std::int64_t most = INT64_MAX,
              std::string_view zero = {}) {
  return {std::move(name), [=, &value](S s) { value = s.integer(least, most, zero); },
          [=, &value] { return value == 0 && !zero.empty() ? Value(zero) : Value(value); }};
}

// A size, or a rate if the name says so. 0 is "off".
template <class T>
Key cap_key(const std::string& name, T& value, std::uint64_t least) {
  return {name, [least, &value](S s) { value = static_cast<T>(s.bytes_or_off(least)); },
          [unit = name.ends_with("rate") ? "/s" : "", &value] {
            return Value(value == 0 ? "off" : spell_bytes(static_cast<std::uint64_t>(value)) + unit);
          }};
}

// `names` are in the order of the enumeration.
template <class T>
Key choice_key(std::string name, T& value, const std::vector<std::string_view>& names) {
  return {std::move(name), [names, &value](S s) { value = s.choice<T>(names); },
          [names, &value] { return Value(names.at(static_cast<std::size_t>(value))); }};
}

bool is_plain(const Schedule& schedule) {
  return schedule.stages.size() == 1 && schedule.stages[0].until == INT64_MAX;
}

Value show_every(const Schedule& schedule) {
  if (!is_plain(schedule)) return {};
  return schedule.stages[0].every == 0 ? Value("off") : Value(schedule.stages[0].every);
}

Value show_schedule(const Schedule& schedule) {
  if (is_plain(schedule)) return {};
  List stages;
  for (const Stage& stage : schedule.stages) {
    Value& shown = stages.emplace_back(Dict{{"every", stage.every}});
    if (stage.until != INT64_MAX) shown["until"] = stage.until;
  }
  return stages;
}

Value show_interval(const IntervalConfig& interval) {
  if (interval.mode == IntervalConfig::Mode::fixed) return spell_seconds(interval.fixed_s);
  return interval.mode == IntervalConfig::Mode::off ? "off" : "auto";
}

Value show_best(const Retention& retention) {
  return Dict{{"metric", retention.ranking.metric},
              {"mode", retention.ranking.maximize ? "max" : "min"},
              {"count", retention.keep_best}};
}

// For a key that has no default of its own.
Key if_set(const Config& config, Key key) {
  key.show = [&config, name = key.name, show = key.show] {
    return config.origins.contains(name) ? show() : Value();
  };
  return key;
}

Setting::Keys keys_of(Config& c) {
  HealthConfig& health = c.client.health;
  return {
      {"daemon.memory_budget", [&](S s) { read_budget(s, c.daemon); },
       [&] {
         return c.daemon.memory_bytes != 0 ? spell_bytes(c.daemon.memory_bytes)
                                           : spell_percentage(c.daemon.memory_share);
       }},
      time_key("daemon.ring_lifetime", c.daemon.ring_lifetime_s),
      share_key("daemon.min_free_memory", c.daemon.min_free_share),
      cap_key("daemon.max_write_rate", c.daemon.max_write_rate, 100 * kKiB),
      count_key("daemon.concurrent_writes", c.daemon.concurrent_writes, 1, 64),
      time_key("daemon.idle_exit", c.daemon.idle_exit_s),
      choice_key("daemon.log_level", c.daemon.log_level, {"info", "warning", "error"}),
      count_key("daemon.metrics_port", c.daemon.metrics_port, 1024, 65535, "off"),
      count_key("ring.slots", c.slots, 1, limits::kSlots),
      choice_key("ring.capture", c.client.capture, {"blocking", "overlap", "device"}),
      count_key("ring.copy_threads", c.client.copy_threads, 1, 64, "auto"),
      time_key("ring.timeout", c.client.timeout_s),
      {"policy.every", [&](S s) { c.client.schedule.stages = {{s.integer(0, INT64_MAX, "off")}}; },
       [&] { return show_every(c.client.schedule); }},
      {"policy.schedule", [&](S s) { c.client.schedule = read_schedule(s); },
       [&] { return show_schedule(c.client.schedule); }},
      {"policy.interval", [&](S s) { read_interval(s, c.interval); },
       [&] { return show_interval(c.interval); }},
      time_key("policy.mtbf", c.interval.mtbf_s),
      share_key("policy.write_slowdown", c.interval.write_slowdown),
      {"policy.disk_share",
       [&](S s) {
         if (s.share() == 0)
           s.refuse(R"(must be above 0. To turn the timer off, set policy.interval = "off")");
         c.interval.disk_share = s.share();
       },
       [&] { return spell_percentage(c.interval.disk_share); }},
      time_key("policy.min_interval", c.interval.min_interval_s),
      share_key("policy.overhead", c.client.overhead),
      flag_key("policy.health", health.enabled),
      time_key("health.cooldown", health.cooldown_s),
      factor_key("health.loss_spike", health.loss_spike),
      factor_key("health.grad_norm_spike", health.grad_norm_spike),
      share_key("health.throughput_drop", health.throughput_drop),
      share_key("health.gpu_utilization_min", health.gpu_utilization_min),
      share_key("health.gpu_utilization_spread", health.gpu_utilization_spread),
      share_key("health.memory_usage_max", health.memory_usage_max),
      share_key("health.communication_overhead_max", health.communication_overhead_max),
      share_key("health.bandwidth_utilization_max", health.bandwidth_utilization_max),
      count_key("retention.keep_last", c.retention.keep_last, 1),
      {"retention.keep_best", [&](S s) { read_best(s, c.retention); },
       [&] { return show_best(c.retention); }},
      count_key("retention.keep_every", c.retention.keep_every, 0, INT64_MAX, "off"),
      count_key("retention.keep_protected", c.retention.keep_protected, 0),
      cap_key("retention.max_size", c.retention.max_bytes, kKiB),
      count_key("peers.copies", c.client.peers.copies, 0, 8),
      cap_key("peers.max_rate", c.client.peers.max_rate, 100 * kKiB),
      flag_key("storage.shared", c.client.peers.shares_disk),
      choice_key("storage.io", c.disk.io, {"auto", "io_uring", "threads"}),
      flag_key("storage.direct", c.disk.direct),
      choice_key("storage.compression", c.write.compression, {"auto", "off", "max"}),
      flag_key("storage.differential", c.write.differential),
      choice_key("storage.validate", c.write.validate, {"metadata", "off", "full"}),
      {"storage.max_file_size", [&](S s) { c.write.max_file_bytes = s.bytes(kChunkBytes); },
       [&] { return spell_bytes(c.write.max_file_bytes); }},
      count_key("storage.threads", c.write.threads, 1, 64, "auto"),
      cap_key("storage.max_write_rate", c.max_write_rate, 100 * kKiB),
      cap_key("storage.scrub_rate", c.scrub_rate, 100 * kKiB),
      {"hooks.on_commit", [&](S s) { c.hooks.on_commit = read_command(s); },
       [&] { return List(c.hooks.on_commit.begin(), c.hooks.on_commit.end()); }},
      time_key("hooks.timeout", c.hooks.timeout_s),
      {"remote.url", [&](S s) { c.remote.url = read_url(s); },
       [&] { return c.remote.url.empty() ? "off" : remote::shown_url(c.remote.url); }},
      {"remote.rclone", [&](S s) { c.remote.rclone = read_path(s, true); }, [&] { return c.remote.rclone; }},
      {"remote.rclone_config",
       [&](S s) { c.remote.rclone_config = s.word() == "auto" ? "" : read_path(s, false); },
       [&] { return c.remote.rclone_config.empty() ? "auto" : c.remote.rclone_config; }},
      cap_key("remote.max_upload_rate", c.remote.max_upload_rate, 100 * kKiB),
      count_key("remote.max_backlog", c.remote.max_backlog, 1),
      time_key("remote.timeout", c.remote.timeout_s),
      if_set(c, count_key("remote.keep_last", c.remote_overrides.keep_last, 1)),
      if_set(c, {"remote.keep_best", [&](S s) { read_best(s, c.remote_overrides); },
                 [&] { return show_best(c.remote_overrides); }}),
      if_set(c, count_key("remote.keep_every", c.remote_overrides.keep_every, 0, INT64_MAX, "off")),
      if_set(c, count_key("remote.keep_protected", c.remote_overrides.keep_protected, 0)),
      if_set(c, cap_key("remote.max_size", c.remote_overrides.max_bytes, kKiB)),
  };
}

// Windows editors and PowerShell's redirection save UTF-16.
std::string as_utf8(std::string_view text) {
  const bool little = text.starts_with("\xff\xfe");
  if (!little && !text.starts_with("\xfe\xff")) return std::string(text);
  const auto unit_at = [&](std::size_t i) {
    return static_cast<std::uint32_t>(static_cast<unsigned char>(text[i + (little ? 1 : 0)]) << 8 |
                                      static_cast<unsigned char>(text[i + (little ? 0 : 1)]));
  };
  std::string out;
  for (std::size_t i = 2; i + 1 < text.size(); i += 2) {
    std::uint32_t point = unit_at(i);
    if (point >> 10 == 0x36 && i + 3 < text.size())
      point = 0x10000 + ((point & 0x3ff) << 10 | (unit_at(i += 2) & 0x3ff));
    const int tail = static_cast<int>(point >= 0x80) + static_cast<int>(point >= 0x800) +
                     static_cast<int>(point >= 0x10000);
    out += static_cast<char>(tail == 0 ? point : 0xff80 >> tail | point >> 6 * tail);
    for (int rest = tail - 1; rest >= 0; --rest) out += static_cast<char>(0x80 | (point >> 6 * rest & 0x3f));
  }
  return out;
}

}  // namespace

void apply_config(Config& config, std::string_view text, std::string_view name, ConfigScope scope) {
  if (text.size() > limits::kJsonBytes)
    fail(ErrorCode::invalid_argument, "the config ", in_quotes(name), " is too large to be one");
  // toml++ bounds the nesting of brackets, but recurses once for each part of a dotted key.
  if (std::ranges::count(text, '.') > 4096)
    fail(ErrorCode::invalid_argument, "the config ", in_quotes(name), " has too many dots: more than 4096");
  toml::table root;
  try {
    root = toml::parse(as_utf8(text));
  } catch (const toml::parse_error& error) {
    fail(ErrorCode::invalid_argument, place(name, error.source()),
         "this is not valid TOML: ", printable(error.description()));
  }
  if (const toml::table* table = root["daemon"].as_table();
      scope == ConfigScope::run && table != nullptr && !table->empty()) {
    Setting{*table, "[daemon]", name}.refuse(
        "belongs in the daemon's own file (CKPTD_CONFIG), not in a run's");
  }
  if (const toml::node* schedule = root["policy"]["schedule"].node();
      schedule != nullptr && root["policy"]["every"]) {
    Setting{*schedule, "policy.schedule", name}.refuse("and policy.every are both set. Keep one");
  }
  Config changed = config;
  const Setting::Keys keys = keys_of(changed);
  Setting{root, "", name}.read_table(keys);
  for (const Key& key : keys) {
    if (const toml::node* node = root.at_path(key.name).node())
      changed.origins[key.name] = cat(name, ':', node->source().begin.line);
  }
  // A schedule of one endless stage is shown as `every`.
  if (root["policy"]["schedule"]) changed.origins["policy.every"] = changed.origins["policy.schedule"];
  config = std::move(changed);
}

Retention Config::remote_retention() const {
  Retention kept = retention;
  const Retention& own = remote_overrides;
  if (origins.contains("remote.keep_last")) kept.keep_last = own.keep_last;
  if (origins.contains("remote.keep_best"))
    std::tie(kept.keep_best, kept.ranking) = std::tie(own.keep_best, own.ranking);
  if (origins.contains("remote.keep_every")) kept.keep_every = own.keep_every;
  if (origins.contains("remote.keep_protected")) kept.keep_protected = own.keep_protected;
  if (origins.contains("remote.max_size")) kept.max_bytes = own.max_bytes;
  return kept;
}

std::vector<ConfigEntry> describe_config(Config config) {
  std::vector<ConfigEntry> entries;
  for (const Key& key : keys_of(config)) {
    Value value = key.show();
    if (!value.is(Value::Kind::none))
      entries.push_back({key.name, std::move(value), config.origins[key.name]});
  }
  return entries;
}

std::vector<std::string> daemon_config_files(const std::string& chosen) {
  if (!chosen.empty()) return {std::filesystem::absolute(chosen)};
  std::vector<std::string> files{"/etc/ckptd/ckptd.toml"};
  if (const std::string xdg = environment("XDG_CONFIG_HOME"), home = environment("HOME");
      xdg.starts_with('/') || home.starts_with('/')) {
    files.push_back(cat(xdg.starts_with('/') ? xdg : home + "/.config", "/ckptd/ckptd.toml"));
  }
  // A container may inherit a HOME that is closed to its user, which then holds no config of theirs.
  std::erase_if(files, [](const std::string& file) {
    return ::access(file.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR || errno == EACCES);
  });
  return files;
}

Config load_config(const std::vector<std::string>& files) {
  Config config;
  for (const std::string& file : files)
    apply_config(config, read_config_file(file), file, ConfigScope::daemon);
  return config;
}

}  // namespace ckptd
