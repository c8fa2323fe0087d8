#include "remote/rclone.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>

#include "common/os/child.hpp"
#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/system.hpp"
#include "common/state/json.hpp"

namespace ckptd::remote {
namespace {

// The URL goes through the environment as an alias, since any user may read a process's arguments.
constexpr std::string_view kAlias = "ckptd_target:";
constexpr std::string_view kAliasVariable = "RCLONE_CONFIG_CKPTD_TARGET_";
// The run's directory is known by its descriptor alone, and its path may lead elsewhere from here.
constexpr std::string_view kHere = "/proc/self/cwd/";
constexpr int kDirectoryNotFound = 3;
constexpr std::size_t kLongestListing = 256 * kMiB;
constexpr std::size_t kLongestLine = 64 * kKiB;
constexpr std::size_t kLongestComplaint = 600;
// Less traffic than this within a timeout may be nothing but retries, and does not count as progress.
constexpr std::uint64_t kLeastTraffic = 256 * kKiB;
// How long rclone gets to exit by itself, so that it can abort a multipart upload.
constexpr double kExitGrace_s = 1;

// rclone takes any flag from the environment. These would hide files, skip work, or divert its reports.
bool would_interfere(std::string_view variable) {
  constexpr std::array kFlags{"BACKUP_DIR",  "COMPARE_DEST", "COPY_DEST", "DELETE_",  "DRY_RUN",
                              "DUMP",        "ERROR_ON_",    "EXCLUDE",   "FILES_",   "FILTER",
                              "HASH_FILTER", "IGNORE_",      "IMMUTABLE", "INCLUDE",  "INTERACTIVE",
                              "LOG_",        "MAX_AGE",      "MAX_DEPTH", "MAX_SIZE", "METADATA_",
                              "MIN_",        "PROGRESS",     "QUIET",     "RC=",      "STATS",
                              "SUFFIX",      "SYSLOG",       "UPDATE",    "VERBOSE"};
  const auto sets = [variable](const char* flag) { return variable.starts_with(cat("RCLONE_", flag)); };
  // With the journal's stream, it would log in the journal's form.
  return variable.starts_with(kAliasVariable) || variable.starts_with("JOURNAL_STREAM=") ||
         std::any_of(kFlags.begin(), kFlags.end(), sets);
}

// "REMOTE:bucket" of "REMOTE:bucket/prefix". An absolute path has none, and is returned whole.
std::string bucket_of(const std::string& url) {
  if (url.starts_with('/')) return url;
  const std::string shown = shown_url(url);  // in which no parameter has a colon
  const std::size_t path_at = url.size() - (shown.size() - shown.find(':', 1) - 1);
  const std::size_t slash = url.find('/', path_at);
  return slash == path_at ? url : url.substr(0, slash);
}

Fd file_of_lines(const Paths& lines) {
  const std::string text = join(lines, "\n") + '\n';
  Fd fd(::memfd_create("ckptd-files", MFD_CLOEXEC));
  if (!fd || ::pwrite(fd.get(), text.data(), text.size(), 0) != static_cast<ssize_t>(text.size()))
    fail_errno("cannot hand rclone its list of files");
  return fd;
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot make a pipe");
    out.reset(ends[0]);
    in.reset(ends[1]);
  }

  // Reads once. To be called only when the pipe is readable.
  void take() {
    std::array<char, 64 * kKiB> buffer;
    const ssize_t count = ::read(out.get(), buffer.data(), buffer.size());
    if (count == 0 || (count < 0 && errno != EINTR)) out.reset();
    if (count <= 0) return;
    text.append(buffer.data(), static_cast<std::size_t>(count));
    total_bytes += static_cast<std::uint64_t>(count);
  }

  Fd out;
  Fd in;
  std::string text;
  std::uint64_t total_bytes = 0;
};

// What rclone's log has said so far.
struct Report {
  std::uint64_t bytes = 0;
  std::uint64_t transfers = 0;
  std::uint64_t others = 0;  // checks and deletions
  std::string last_error;
  std::string last_message;

  void take_lines(std::string& text) {
    std::size_t at = 0;
    for (std::size_t end = 0; (end = text.find('\n', at)) != std::string::npos; at = end + 1)
      take(text.substr(at, end - at));
    text.erase(0, text.size() - at > kLongestLine ? text.size() : at);
  }

  void take(const std::string& line) {
    try {
      const Value entry = from_json(line);
      const Value* stats = entry.find("stats");
      if (stats == nullptr) {
        last_message = entry.at("msg").as_string();
        return;
      }
      const auto count = [stats](const char* key) {
        return static_cast<std::uint64_t>(stats->at(key).as_int());
      };
      bytes = std::max(bytes, count("bytes"));
      transfers = count("transfers");
      others = count("checks") + count("deletes");
      if (const Value* error = stats->find("lastError")) last_error = error->as_string();
    } catch (const Error&) {
      // Older releases end with plain text, whose first line starts with "YYYY/MM/DD hh:mm:ss ".
      constexpr std::size_t kStamp = 20;
      if (line.size() > kStamp && line[4] == '/' && line[13] == ':') {
        last_message = line.substr(kStamp);
      } else if (last_message.size() < kLongestLine) {
        last_message += cat(last_message.empty() ? "" : " ", line);
      }
    }
  }
};

// All that a process has read and written, sockets included; 0 where the kernel does not count it. rclone's
// own figures stand still while it hashes a file, or sends what it has buffered.
std::uint64_t traffic_of(pid_t process) {
  const std::string text = read_system_file(cat("/proc/", process, "/io"));
  std::uint64_t total = 0;
  for (const std::string_view key : {"rchar:", "wchar:"}) {
    if (const std::size_t at = text.find(key); at != std::string::npos)
      total += std::strtoull(text.c_str() + at + key.size(), nullptr, 10);
  }
  return total;
}

// Ends the child, unless it has ended.
class Child {
 public:
  explicit Child(Launch launch) : pid_(start_child(std::move(launch))) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (has_ended()) return;
    ::kill(-pid_, SIGTERM);
    for (const double until_s = monotonic_seconds() + kExitGrace_s; monotonic_seconds() < until_s;) {
      if (has_ended()) return;
      sleep_seconds(0.01);
    }
    kill_child(pid_);
  }

  bool has_ended() {
    ended_ = ended_ || ::waitpid(pid_, &status_, WNOHANG) != 0;
    return ended_;
  }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] int status() const { return status_; }

 private:
  pid_t pid_;
  int status_ = -1;
  bool ended_ = false;
};

// Waits for either pipe, and reads what has come. Returns whether anything had.
bool take_from(Pipe& output, Pipe& errors, int timeout_ms) {
  std::array<pollfd, 2> watched{{{output.out.get(), POLLIN, 0}, {errors.out.get(), POLLIN, 0}}};
  if (::poll(watched.data(), watched.size(), timeout_ms) <= 0) return false;
  if (watched[0].revents != 0) output.take();
  if (watched[1].revents != 0) errors.take();
  return true;
}

}  // namespace

std::optional<Listing> parse_listing(std::string_view text) {
  Listing listing;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    std::int64_t size_bytes = 0;
    const auto [end, error] = std::from_chars(line.begin(), line.end(), size_bytes);
    if (error != std::errc{} || end == line.end() || *end != ';') return std::nullopt;
    listing[std::string(end + 1, line.end())] = static_cast<std::uint64_t>(size_bytes);
  }
  return listing;
}

void Monitor::beat(bool advanced) {
  ++beats;
  if (advanced) ++progress;
  if (on_beat) on_beat();
  if (cancelled) fail(ErrorCode::daemon, "the work with the remote was cancelled");
}

BeatListener::BeatListener(Monitor& monitor, std::function<void()> on_beat)
    : monitor_(monitor), earlier_(monitor.on_beat) {
  monitor.on_beat = [this, own = std::move(on_beat)] {
    if (earlier_) earlier_();
    own();
  };
}

struct Rclone::Result {
  std::string output;
  std::uint64_t transfers = 0;
  bool missing = false;
};

Rclone::Rclone(Options options, const std::string& run_id, int directory, std::uint32_t umask,
               Monitor& monitor)
    : options_(std::move(options)),
      url_(run_url(options_.url, run_id)),
      program_(find_on_path(options_.rclone).value_or("")),
      directory_(directory),
      umask_(umask),
      monitor_(monitor) {
  if (::access(program_.c_str(), X_OK) != 0) {
    fail(ErrorCode::invalid_argument, "a remote needs rclone, but ", in_quotes(options_.rclone),
         program_.empty() ? cat(" is not on the PATH of ", program_invocation_short_name, ", which is ",
                                in_quotes(environment("PATH")))
                          : " cannot be run",
         ". Install it, or give its absolute path as remote.rclone");
  }
  if (!options_.rclone_config.empty() && ::access(options_.rclone_config.c_str(), R_OK) != 0)
    fail_errno(program_invocation_short_name, " cannot read remote.rclone_config, ",
               in_quotes(options_.rclone_config));
}

std::string Rclone::label() const { return "the remote " + in_quotes(shown_url(url_)); }

Rclone::Result Rclone::run(std::string_view purpose, std::vector<std::string> words, const Paths& operands,
                           const Paths& files, bool may_be_missing, const std::string& other_url) {
  const bool sends = words[0] == "copy" && operands[0].starts_with(kHere);
  words.insert(words.begin(), program_);
  words.insert(words.end(), {"--use-json-log", "--stats=500ms", "--stats-log-level=NOTICE",
                             "--ask-password=false", "--low-level-retries=3", "--contimeout=15s"});
  words.emplace_back(words[1] == "copy" && !sends ? "--retries=3" : "--retries=1");
  if (!options_.rclone_config.empty()) words.push_back("--config=" + options_.rclone_config);
  if (!files.empty()) words.insert(words.end(), {"--files-from-raw=-", "--no-traverse"});
  words.emplace_back("--");
  words.insert(words.end(), operands.begin(), operands.end());
  std::vector<std::string> variables = inherited_variables(would_interfere);
  variables.insert(variables.end(), {cat(kAliasVariable, "TYPE=alias"),
                                     cat(kAliasVariable, "REMOTE=", other_url.empty() ? url_ : other_url)});
  // Before an upload rclone would make sure of the bucket by creating it, which few credentials may do.
  // Unlike flags, these are no error in a release that lacks one.
  for (const char* option :
       {"S3_NO_CHECK_BUCKET", "GCS_NO_CHECK_BUCKET", "OOS_NO_CHECK_BUCKET", "AZUREBLOB_NO_CHECK_CONTAINER"}) {
    if (environment(cat("RCLONE_", option).c_str()).empty())
      variables.push_back(cat("RCLONE_", option, "=true"));
  }

  const Fd input = file_of_lines(files);
  Pipe output;
  Pipe errors;
  Child child({program_, std::move(words), std::move(variables), directory_, umask_, input.get(),
               output.in.get(), errors.in.get(), true});
  output.in.reset();
  errors.in.reset();

  Report report;
  const auto refuse = [&](ErrorCode code, std::string why) {
    std::replace_if(
        why.begin(), why.end(), [](char byte) { return byte == '\n' || byte == '\t'; }, ' ');
    why = without_secrets(std::move(why), url_);
    if (why.find("find section in config") != std::string::npos) {
      why += cat(". The rclone of ", program_invocation_short_name,
                 " does not know that remote: see `rclone config`, or set remote.rclone_config");
    }
    fail(code, "cannot ", purpose, ' ', label(), ": ", printable(cut_text(why, kLongestComplaint)));
  };
  std::uint64_t done = 0;
  std::uint64_t traffic = 0;
  for (double advanced_at_s = monotonic_seconds();;) {
    const bool ended = child.has_ended();
    const bool heard = take_from(output, errors, ended ? 0 : output.out || errors.out ? 100 : 1);
    const std::uint64_t bytes_before = report.bytes;
    report.take_lines(errors.text);
    if (sends) monitor_.sent_bytes += report.bytes - bytes_before;
    if (output.text.size() > kLongestListing)
      refuse(ErrorCode::io, cat("its listing is over ", format_bytes(kLongestListing)));
    if (ended && !heard) break;

    const std::uint64_t done_now = report.bytes + report.transfers + report.others + output.total_bytes;
    const std::uint64_t traffic_now = ended ? 0 : traffic_of(child.pid());
    const bool advanced = std::exchange(done, done_now) != done_now ||
                          traffic_now > traffic + errors.total_bytes + kLeastTraffic;
    if (advanced) {
      advanced_at_s = monotonic_seconds();
      traffic = traffic_now - std::min(traffic_now, errors.total_bytes);
    }
    monitor_.beat(advanced);
    if (monotonic_seconds() - advanced_at_s > options_.timeout_s) {
      refuse(ErrorCode::timeout, cat("rclone made no progress for ", format_seconds(options_.timeout_s),
                                     ". Check the network, or raise remote.timeout"));
    }
  }
  const int status = child.status();
  if (may_be_missing && WIFEXITED(status) && WEXITSTATUS(status) == kDirectoryNotFound && output.text.empty())
    return {.missing = true};
  if (WIFSIGNALED(status)) refuse(ErrorCode::io, cat("rclone died of signal ", WTERMSIG(status)));
  if (status != 0) {
    const std::string& said = report.last_error.empty() ? report.last_message : report.last_error;
    refuse(ErrorCode::io, said.empty() ? cat("rclone exited with status ", WEXITSTATUS(status)) : said);
  }
  return {std::move(output.text), report.transfers};
}

std::string Rclone::version() {
  const std::string output = run("run rclone for", {"version"}, {}, {}).output;
  return cat(output.substr(0, output.find('\n')), " at ", program_);
}

bool Rclone::exists() {
  const auto lists = [this](const std::string& url) {
    return !run("reach", {"lsf", "--dirs-only"}, {std::string(kAlias)}, {}, true, url).missing;
  };
  const std::string bucket = bucket_of(options_.url);
  return lists(options_.url) || (bucket != options_.url && lists(bucket));
}

void Rclone::try_writing() {
  const std::string name = cat("probe.ckptd-tmp-", format_hex(random_u64()));
  run("upload to", {"touch"}, {cat(kAlias, name)}, {});
  remove({name});
}

Listing Rclone::list() {
  const Result result = run("reach", {"lsf", "--recursive", "--format=sp"}, {std::string(kAlias)}, {}, true);
  // A missing run may also mean a path that is not mounted, or any server's 404, so its parent is checked.
  if (result.missing && !exists()) {
    fail(ErrorCode::io, "cannot reach ", label(), ": rclone does not find ",
         in_quotes(shown_url(options_.url)),
         ". Check remote.url and any mount, or create it with `rclone mkdir`");
  }
  if (auto listing = parse_listing(result.output)) return std::move(*listing);
  fail(ErrorCode::io, "cannot reach ", label(), ": ", in_quotes(program_),
       " does not list files as rclone does");
}

void Rclone::upload(const std::string& from, const std::string& to, const Paths& names) {
  if (names.empty()) return;
  std::vector<std::string> words{"copy", "--ignore-times", "--copy-links"};
  if (options_.max_upload_rate > 0)
    words.push_back(cat("--bwlimit=", static_cast<std::uint64_t>(options_.max_upload_rate), 'B'));
  // rclone passes over a file that has gone.
  const Result result = run("upload to", std::move(words), {cat(kHere, from), cat(kAlias, to)}, names);
  if (result.transfers < names.size()) {
    fail(ErrorCode::io, "cannot upload to ", label(), ": rclone sent only ", result.transfers, " of ",
         names.size(), " files");
  }
}

void Rclone::download(const Paths& paths, const std::string& to) {
  if (!paths.empty()) run("fetch from", {"copy"}, {std::string(kAlias), cat(kHere, to)}, paths);
}

void Rclone::remove(const Paths& paths) {
  if (!paths.empty()) run("remove files from", {"delete"}, {std::string(kAlias)}, paths);
}

void Rclone::remove_empty_directories(const std::string& below) {
  run("remove directories from", {"rmdirs", "--leave-root"}, {cat(kAlias, below)}, {}, true);
}

}  // namespace ckptd::remote
