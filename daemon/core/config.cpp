#include "daemon/core/config.hpp"

#include <toml++/toml.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "daemon/core/units.hpp"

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
    refuse(cat("must be ", what, ", not ", printable(found.str().substr(0, 80))));
  }
  [[nodiscard]] std::string word() const { return folded(node.value_or(std::string_view())); }

  [[nodiscard]] bool flag() const {
    if (!node.is_boolean()) expected("true or false");
    return node.value_or(false);
  }
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most = INT64_MAX) const {
    const auto value = node.is_number() ? node.value<std::int64_t>() : std::nullopt;
    if (!value || *value < least || *value > most) {
      expected(most == INT64_MAX ? cat("a whole number of at least ", least)
                                 : cat("a whole number from ", least, " to ", most));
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
  [[nodiscard]] std::uint32_t threads() const { return word() == "auto" ? 0 : integer(1, 64); }

  // The position of the value among `choices`.
  template <class T>
  [[nodiscard]] T choice(std::initializer_list<std::string_view> choices) const {
    const auto* found = std::find(choices.begin(), choices.end(), word());
    if (found != choices.end()) return static_cast<T>(found - choices.begin());
    std::vector<std::string> names;
    for (const auto name : choices) names.push_back(in_quotes(name));
    expected(cat("one of ", join(names, ", ")));
  }

  using Readers = std::vector<std::pair<std::string, std::function<void(const Setting&)>>>;

  // Hands each key of a table to its reader. A reader's name may have dots, to reach into inner tables.
  void read_table(const Readers& readers, const std::string& prefix = "") const {
    if (!node.is_table()) expected("a table");
    for (const auto& [name, value] : *node.as_table()) {
      const std::string path = cat(prefix, name.str());
      const Setting inner{value, cat(key, key.empty() ? "" : ".", name.str()), file};
      const auto reader =
          std::find_if(readers.begin(), readers.end(), [&](const auto& r) { return r.first == path; });
      if (reader != readers.end()) {
        reader->second(inner);
      } else if (std::any_of(readers.begin(), readers.end(),
                             [&](const auto& r) { return r.first.starts_with(path + '.'); })) {
        inner.read_table(readers, path + '.');
      } else {
        inner.refuse(cat("is not a known key. Did you mean ", nearest(readers, path, value.is_table()), "?"));
      }
    }
  }

  // A key that is right but for its table counts as near.
  static std::string nearest(const Readers& readers, const std::string& path, bool is_table) {
    const auto leaf = [](const std::string& name) { return name.substr(name.rfind('.') + 1); };
    std::pair<std::size_t, std::string> best{SIZE_MAX, ""};
    for (const auto& reader : readers) {
      const std::string name = is_table ? reader.first.substr(0, reader.first.find('.')) : reader.first;
      best = std::min(
          best, {std::min(edit_distance(path, name), 2 * edit_distance(leaf(path), leaf(name)) + 1), name});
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

Setting::Readers readers_for(Config& c) {
  using S = const Setting&;
  HealthConfig& health = c.client.health;
  return {
      {"daemon.memory_budget", [&](S s) { read_budget(s, c.daemon); }},
      {"daemon.ring_lifetime", [&](S s) { c.daemon.ring_lifetime_s = s.seconds(); }},
      {"daemon.idle_exit", [&](S s) { c.daemon.idle_exit_s = s.seconds(); }},
      {"daemon.log_level",
       [&](S s) {
         static_cast<void>(s.choice<int>({"info", "warning", "error"}));
         c.daemon.log_level = s.word();
       }},
      {"ring.slots", [&](S s) { c.slots = s.integer(2, limits::kSlots); }},
      {"ring.capture", [&](S s) { static_cast<void>(s.choice<int>({"blocking"})); }},
      {"ring.copy_threads", [&](S s) { c.client.copy_threads = s.threads(); }},
      {"ring.timeout", [&](S s) { c.client.timeout_s = s.seconds(); }},
      {"policy.every", [&](S s) { c.client.schedule.stages = {{s.word() == "off" ? 0 : s.integer(0)}}; }},
      {"policy.schedule", [&](S s) { c.client.schedule = read_schedule(s); }},
      {"policy.interval", [&](S s) { read_interval(s, c.interval); }},
      {"policy.mtbf", [&](S s) { c.interval.mtbf_s = s.seconds(); }},
      {"policy.min_interval", [&](S s) { c.interval.min_interval_s = s.seconds(); }},
      {"policy.disk_share",
       [&](S s) {
         if (s.share() == 0)
           s.refuse(R"(must be above 0. To turn the timer off, set policy.interval = "off")");
         c.interval.disk_share = s.share();
       }},
      {"policy.write_slowdown", [&](S s) { c.interval.write_slowdown = s.share(); }},
      {"policy.overhead", [&](S s) { c.client.overhead = s.share(); }},
      {"policy.health", [&](S s) { health.enabled = s.flag(); }},
      {"health.cooldown", [&](S s) { health.cooldown_s = s.seconds(); }},
      {"health.loss_spike", [&](S s) { health.loss_spike = s.positive(); }},
      {"health.grad_norm_spike", [&](S s) { health.grad_norm_spike = s.positive(); }},
      {"health.throughput_drop", [&](S s) { health.throughput_drop = s.share(); }},
      {"health.gpu_utilization_min", [&](S s) { health.gpu_utilization_min = s.share(); }},
      {"health.gpu_utilization_spread", [&](S s) { health.gpu_utilization_spread = s.share(); }},
      {"health.memory_usage_max", [&](S s) { health.memory_usage_max = s.share(); }},
      {"health.communication_overhead_max", [&](S s) { health.communication_overhead_max = s.share(); }},
      {"health.bandwidth_utilization_max", [&](S s) { health.bandwidth_utilization_max = s.share(); }},
      {"retention.keep_last", [&](S s) { c.retention.keep_last = s.integer(1); }},
      {"retention.keep_best", [&](S s) { read_best(s, c.retention); }},
      {"retention.keep_every", [&](S s) { c.retention.keep_every = s.word() == "off" ? 0 : s.integer(0); }},
      {"retention.keep_protected", [&](S s) { c.retention.keep_protected = s.integer(0); }},
      {"retention.max_size", [&](S s) { c.retention.max_bytes = s.bytes_or_off(kKiB); }},
      {"storage.io",
       [&](S s) {
         c.disk.io = s.choice<IoMode>({"auto", "io_uring", "threads"});
       }},
      {"storage.direct", [&](S s) { c.disk.direct = s.flag(); }},
      {"storage.compression",
       [&](S s) {
         c.write.compression = s.choice<Compression>({"auto", "off", "max"});
       }},
      {"storage.differential", [&](S s) { c.write.differential = s.flag(); }},
      {"storage.validate",
       [&](S s) {
         c.write.validate = s.choice<Validation>({"metadata", "off", "full"});
       }},
      {"storage.max_file_size", [&](S s) { c.write.max_file_bytes = s.bytes(kChunkBytes); }},
      {"storage.threads", [&](S s) { c.write.threads = s.threads(); }},
      {"storage.max_write_rate",
       [&](S s) { c.max_write_rate = static_cast<double>(s.bytes_or_off(100 * kKiB)); }},
      {"remote.url", [&](S s) { s.refuse("is set, but this release cannot mirror runs. Remove it"); }},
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
  Setting{root, "", name}.read_table(readers_for(changed));
  config = std::move(changed);
}

}  // namespace ckptd
