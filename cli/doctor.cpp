#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/statfs.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "cli/cli.hpp"
#include "common/ipc/socket.hpp"
#include "common/os/memory.hpp"
#include "common/os/system.hpp"
#include "daemon/core/base/config.hpp"
#include "libclient/session/admin.hpp"
#include "remote/rclone.hpp"
#include "store/disk/probe.hpp"
#include "store/format/files.hpp"

namespace ckptd::cli {
namespace {

enum class Grade : std::uint8_t { ok, warning, problem };

struct Finding {
  Grade verdict;
  std::string text;
  std::string cure;
};

class Doctor {
 public:
  // A run that does not exist yet will lie on its nearest parent's file system.
  explicit Doctor(const std::string& directory)
      : directory_(std::filesystem::absolute(directory.empty() ? "." : directory).lexically_normal()) {
    for (std::error_code ignored;
         directory_.has_relative_path() && !std::filesystem::exists(directory_, ignored);)
      directory_ = directory_.parent_path();
  }

  Finding config() {
    const std::vector<std::string> files = daemon_config_files(environment("CKPTD_CONFIG"));
    config_ = load_config(files);
    return {Grade::ok, files.empty() ? "built-in defaults" : join(files, ", ")};
  }

  Finding socket() {
    const std::string path = daemon_socket_path();
    daemon_ = admin::status();
    if (daemon_) {
      return {Grade::ok, cat("ckptd ", cell(daemon_->at("version")), ", process ", cell(daemon_->at("pid")),
                             ", answers at ", path)};
    }
    prepare_socket_directory(path);
    if (::access(std::filesystem::absolute(path).parent_path().c_str(), W_OK) != 0) {
      return {Grade::problem, cat("no daemon listens at ", path, ", and none can start in its directory"),
              "Start the socket's systemd unit, or set CKPTD_SOCKET to a path of your own."};
    }
    return {Grade::ok, "the first trainer will start a daemon at " + path};
  }

  Finding lifetime() {
    const std::string job = daemon_ ? daemon_->at("dies_with").as_string() : enclosing_job();
    if (!job.empty()) {
      return {Grade::warning, cat("the daemon and its rings will not outlive ", job),
              "Start the trainer with `ckpt run -- COMMAND`, so that its last snapshot reaches the disk."};
    }
    if (daemon_ && daemon_->at("descriptor_store").as_bool())
      return {Grade::ok, "systemd holds the rings, so they outlive both trainer and daemon"};
    return {
        Grade::warning, "rings outlive the trainer or the daemon, but not both",
        "For that, run `ckpt install-units`, or have root run `systemctl enable --now ckptd@$USER.socket`."};
  }

  Finding memory() {
    const MemoryInfo memory = read_memory_info();
    const std::uint64_t budget =
        daemon_ ? natural(daemon_->at("memory_budget")) : config_.daemon.budget_bytes(memory.total_bytes);
    const std::uint64_t reserved = daemon_ ? natural(daemon_->at("memory_reserved")) : 0;
    const std::uint64_t available =
        daemon_ ? natural(daemon_->at("memory_available")) : memory.available_bytes;
    const std::uint64_t unused = budget - std::min(budget, reserved);
    const std::uint64_t room = std::min(unused, available);
    const std::string text =
        cat("the budget is ", format_bytes(budget), ", rings hold ", format_bytes(reserved), " and ",
            format_bytes(available), " is free: room for a state of ", format_bytes(room / 2),
            ". One of up to ", format_bytes(room), " gets one slot, and a larger one streams to disk");
    if (available >= unused) return {Grade::ok, text};
    return {Grade::warning, text,
            "The budget exceeds the free memory. For a larger state, free some or raise the cgroup's limit."};
  }

  Finding rings() {
    if (!daemon_) return {Grade::ok, "no daemon runs"};
    std::vector<std::string> short_ones;
    std::string cause;
    for (const Value& run : daemon_->at("runs").as_list()) {
      if (run.at("ring_shortage").is(Value::Kind::none)) continue;
      const std::string mode = cell(run.at("ring_mode"));
      const std::string text = cat("run ", in_quotes(cell(run.at("id"))),
                                   mode == "streaming" ? " is streaming"
                                   : mode == "ring"    ? " has fewer slots"
                                                       : " has one slot",
                                   ", and a crash costs ", cell(run.at("crash_cost")));
      if (std::ranges::find(short_ones, text) == short_ones.end()) short_ones.push_back(text);
      cause = cell(run.at("ring_shortage"));
    }
    if (short_ones.empty()) return {Grade::ok, "each open run has the slots that it asks for"};
    return {Grade::warning, join(short_ones, "; "), cat("The cause: ", cause, ".")};
  }

  Finding limits() {
    const auto limit = [](int resource) {
      rlimit found{};
      return ::getrlimit(resource, &found) == 0 ? found.rlim_cur : RLIM_INFINITY;
    };
    if (const rlim_t bytes = limit(RLIMIT_FSIZE); bytes != RLIM_INFINITY) {
      return {Grade::warning,
              cat("no file may exceed ", format_bytes(bytes), ", and each part of a ring counts as one"),
              "Run `ulimit -f unlimited` before the daemon starts."};
    }
    if (const rlim_t bytes = limit(RLIMIT_AS); bytes != RLIM_INFINITY) {
      return {Grade::warning, cat("a process may map only ", format_bytes(bytes), ", its ring included"),
              "Run `ulimit -v unlimited` before the trainer starts."};
    }
    return {Grade::ok, "none on file size or address space"};
  }

  Finding io_uring() {
    const auto disk = open_disk("/");
    disk->make_queue(1);
    const std::string io = disk->describe_io();
    if (io.starts_with("io_uring")) return {Grade::ok, "available"};
    const bool demanded = config_.disk.io == IoMode::io_uring;
    return {demanded ? Grade::problem : Grade::warning, "writes need " + io.substr(0, io.rfind(", ")),
            cat(demanded ? "Set storage.io to \"auto\". " : "",
                "To get io_uring, set the sysctl kernel.io_uring_disabled to 0, and allow io_uring_setup, "
                "io_uring_enter and io_uring_register in the container's seccomp profile.")};
  }

  Finding file_system() {
    const FileSystem found = probe_file_system(open_directory(directory_).get(), directory_);
    const std::string where = cat(found.type, " at ", directory_.string());
    if (!found.lack.empty())
      return {Grade::problem, cat(where, " cannot ", found.lack), cat(kUseLocalDirectory, '.')};
    if (!found.lack_among_ranks.empty()) {
      return {Grade::warning,
              cat(where, " serves only jobs of one rank, since it cannot ", found.lack_among_ranks),
              cat(kUseClusterFileSystem, '.')};
    }
    return {Grade::ok, where + " has every operation that a run needs"};
  }

  // Some file systems accept the flag and then fail each write, so only a write tells.
  Finding direct_io() {
    const auto disk = open_disk(directory_);
    const std::string name = temporary_name(".ckpt-doctor");
    auto file = disk->create(name, true);
    alignas(kBlockBytes) static const std::array<std::byte, kBlockBytes> kBlock{};
    const std::int64_t written = file->write_some(0, kBlock);
    const bool direct = file->is_direct() && written != -EINVAL;
    file.reset();
    disk->remove(name);
    if (written < 0 && written != -EINVAL)
      throw SystemError(static_cast<int>(-written), "cannot write to " + in_quotes(disk->root()));
    if (direct) return {Grade::ok, "works in " + disk->root()};
    return {Grade::warning, cat("refused in ", disk->root(), ", so writes go through the page cache"),
            "That is safe, but evicts other data. To avoid it, keep runs on ext4, XFS or the like."};
  }

  Finding space() {
    struct statfs info {};
    if (::statfs(directory_.c_str(), &info) != 0)
      fail_errno("cannot inspect ", in_quotes(directory_.string()));
    const std::uint64_t free_bytes = info.f_bavail * static_cast<std::uint64_t>(info.f_bsize);
    const std::string text = cat(format_bytes(free_bytes), " is free in ", directory_.string());
    const char* make_room = "Free some, run `ckpt prune`, or choose another disk.";
    const std::uint64_t state_bytes = latest_state_bytes();
    if (free_bytes < std::max<std::uint64_t>(state_bytes, kMiB))
      return {Grade::problem, text + ", too little for a full checkpoint", make_room};
    if (info.f_type == TMPFS_MAGIC || info.f_type == RAMFS_MAGIC || info.f_type == OVERLAYFS_SUPER_MAGIC) {
      return {Grade::warning,
              cat(text, ", which ",
                  info.f_type == OVERLAYFS_SUPER_MAGIC ? "goes with its container" : "is memory"),
              "Keep runs on a disk or a volume."};
    }
    if (free_bytes < std::max<std::uint64_t>(2 * state_bytes, kGiB)) return {Grade::warning, text, make_room};
    return {Grade::ok, text};
  }

  Finding remote() {
    if (config_.remote.url.empty()) return {Grade::ok, "the daemon's config names none"};
    const Fd root = open_directory("/");
    remote::Monitor monitor;
    remote::Rclone rclone(config_.remote, "", root.get(), 077, monitor);
    const std::string version = rclone.version();
    if (!rclone.exists()) {
      return {Grade::warning, cat(version, " finds nothing at ", rclone.label()),
              "No run opens until it is there. Check remote.url, or create it with `rclone mkdir`."};
    }
    rclone.try_writing();
    const std::string text =
        cat(version, " reaches ", rclone.label(), ", and can upload and remove files there");
    if (!daemon_ || !daemon_->at("descriptor_store").as_bool() || !config_.remote.rclone_config.empty())
      return {Grade::ok, text};
    return {Grade::warning, text + " from this shell, but systemd gives the daemon another environment",
            "Keep the credentials in a file, and name it in remote.rclone_config."};
  }

 private:
  [[nodiscard]] std::uint64_t latest_state_bytes() const {
    const auto disk = open_disk(directory_);
    const auto record = disk->exists(paths::kRun) ? newest_record(*disk) : std::nullopt;
    return record ? record->raw_bytes : 0;
  }

  std::filesystem::path directory_;
  Config config_;
  std::optional<Value> daemon_;
};

struct Check {
  const char* name;
  Finding (Doctor::*run)();
  const char* cure;  // for when it throws
};

// Later checks use what the first two find.
constexpr std::array kChecks{
    Check{"config", &Doctor::config, "Correct the file. `ckpt config FILE` checks one."},
    Check{"socket", &Doctor::socket, "Restart the daemon, or set CKPTD_SOCKET to a new path of your own."},
    Check{"lifetime", &Doctor::lifetime, "Use a daemon of this release."},
    Check{"memory", &Doctor::memory, "Use a daemon of this release."},
    Check{"rings", &Doctor::rings, "Use a daemon of this release."},
    Check{"limits", &Doctor::limits, ""},
    Check{"io_uring", &Doctor::io_uring, "Raise the limits on threads and open files."},
    Check{"file system", &Doctor::file_system,
          "Name a directory that you can write to: `ckpt doctor DIRECTORY`."},
    Check{"direct I/O", &Doctor::direct_io,
          "Name a directory that you can write to: `ckpt doctor DIRECTORY`."},
    Check{"space", &Doctor::space, "Name a directory that you can read: `ckpt doctor DIRECTORY`."},
    Check{"remote", &Doctor::remote,
          "Try the URL with `rclone lsf` and `rclone copy`, and correct [remote], rclone's own config or "
          "what the credentials may do."}};

}  // namespace

int doctor(const Arguments& arguments) {
  constexpr std::array kVerdicts{"ok", "warning", "problem"};
  Doctor doctor(arguments.directory);
  List findings;
  std::vector<std::vector<std::string>> rows;
  bool sound = true;
  for (const Check& check : kChecks) {
    Finding finding{};
    try {
      finding = (doctor.*check.run)();
    } catch (const Error& error) {
      finding = {Grade::problem, error.what(), check.cure};
    }
    sound = sound && finding.verdict != Grade::problem;
    const char* verdict = kVerdicts.at(static_cast<std::size_t>(finding.verdict));
    findings.emplace_back(Dict{{"check", check.name},
                               {"verdict", verdict},
                               {"finding", finding.text},
                               {"cure", finding.cure.empty() ? Value() : Value(finding.cure)}});
    rows.push_back({verdict, check.name, finding.text});
    if (!finding.cure.empty()) rows.push_back({"", "", finding.cure});
  }
  arguments.json ? print_json(findings) : print_table(rows);
  return sound ? 0 : 1;
}

}  // namespace ckptd::cli
