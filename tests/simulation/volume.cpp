#include "tests/simulation/volume.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "common/os/fail.hpp"

namespace ckptd::test {

struct Volume::Node {
  struct Entry {
    std::shared_ptr<Node> node;
    std::uint64_t number = 0;  // in the order in which names were made
    const Process* maker = nullptr;
  };
  // A rename has both names, and is atomic.
  struct Naming {
    std::string removed;
    std::string added;
    Entry entry;

    void apply(std::map<std::string, Entry>& to) const {
      to.erase(removed);
      if (!added.empty()) to[added] = entry;
    }
  };
  // Without bytes, it sets the size.
  struct Write {
    std::uint64_t offset;
    std::string bytes;

    void apply(std::string& to) const {
      if (bytes.empty() || to.size() < offset + bytes.size()) to.resize(offset + bytes.size());
      to.replace(offset, bytes.size(), bytes);
    }
  };

  bool is_directory = false;
  std::map<std::string, Entry> entries, synced_entries;
  std::vector<Naming> namings;
  std::string bytes, synced_bytes;
  std::vector<Write> writes;
  std::shared_ptr<Process> locker;
  std::uint64_t note = 0;
};

class Volume::Mount final : public Disk, public std::enable_shared_from_this<Mount> {
 public:
  Mount(Volume& on, std::shared_ptr<Process> of) : volume(on), process(std::move(of)) {}

  [[nodiscard]] std::unique_lock<std::recursive_mutex> enter() const {
    std::unique_lock lock(volume.mutex_);
    if (process->dead) throw SystemError(EIO, "the process is dead");
    return lock;
  }

  // 0, an errno or kPretend.
  int ask(std::string_view verb, const std::string& path) {
    const int answer = volume.intercept && !process->dead ? volume.intercept({verb, path, *process}) : 0;
    return process->dead ? EIO : answer;
  }

  bool proceeds(std::string_view verb, const std::string& path) {
    const int answer = ask(verb, path);
    if (answer > 0) throw SystemError(answer, cat("cannot ", verb, ' ', label(path)));
    return answer == 0;
  }

  [[nodiscard]] std::string root() const override { return root_; }
  std::unique_ptr<File> open(const std::string& path, bool direct) override;
  std::unique_ptr<File> create(const std::string& path, bool direct) override;
  std::unique_ptr<IoQueue> make_queue(unsigned depth) override;
  std::unique_ptr<FileLock> try_lock(const std::string& path) override;

  std::optional<std::uint64_t> size_of(const std::string& path) override {
    const auto lock = enter();
    const auto node = find(path);
    return node ? std::optional(node->bytes.size()) : std::nullopt;
  }

  std::vector<std::string> list(const std::string& directory) override {
    const auto lock = enter();
    std::vector<std::string> names;
    const auto node = find(directory);
    if (!node) return names;
    std::map<std::uint64_t, std::string> by_age;  // names have random parts, which must not change a replay
    for (const auto& [name, entry] : node->entries) {
      if (!process->lags || entry.number <= process->began || entry.maker == process.get())
        by_age[entry.number] = name;
    }
    for (const auto& [number, name] : by_age) names.push_back(name);
    return names;
  }

  void make_directory(const std::string& path) override {
    const auto lock = enter();
    if (!find(path) && proceeds("mkdir", path)) add(path, std::make_shared<Node>(Node{true}));
  }

  void sync_directory(const std::string& path) override {
    const auto lock = enter();
    if (path == ".." || !proceeds("syncdir", path)) return;
    const auto node = existing(path);
    node->synced_entries = node->entries;
    node->namings.clear();
  }

  bool rename(const std::string& from, const std::string& to) override {
    const auto lock = enter();
    if (!proceeds("rename", to)) return true;
    if (const auto old = find(to); old && !old->entries.empty()) return false;
    const bool is_within_directory = parent_of(from) == parent_of(to);
    add(to, existing(from), is_within_directory ? name_of(from) : "");
    if (!is_within_directory) change(from, {name_of(from)});
    return true;
  }

  bool link(const std::string& from, const std::string& to) override {
    const auto lock = enter();
    if (!proceeds("link", to)) return true;
    const auto node = existing(from);
    if (find(to)) return false;
    add(to, node);
    return true;
  }

  void remove(const std::string& path) override {
    const auto lock = enter();
    if (const auto node = find(path); node && node->is_directory)
      throw SystemError(EISDIR, "cannot remove " + label(path));
    if (find(path) && proceeds("remove", path)) change(path, {name_of(path)});
  }

  void remove_directory(const std::string& path) override {
    const auto lock = enter();
    if (const auto node = find(path); node && node->entries.empty() && proceeds("rmdir", path))
      change(path, {name_of(path)});
  }

  [[nodiscard]] DirectoryId identity() const override { return {1, 1}; }
  [[nodiscard]] bool is_deleted() const override { return false; }
  // Its locks reach every node, so they need no help.
  [[nodiscard]] bool may_be_shared() const override { return false; }
  [[nodiscard]] std::string describe_io() const override { return "simulated"; }

  Volume& volume;
  const std::shared_ptr<Process> process;

 private:
  static std::string name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }
  static std::string parent_of(const std::string& path) {
    return path.find('/') == std::string::npos ? "." : path.substr(0, path.rfind('/'));
  }

  [[nodiscard]] std::shared_ptr<Node> find(const std::string& path) const {
    if (path == ".") return volume.root_;
    const auto parent = find(parent_of(path));
    if (!parent) return nullptr;
    const auto found = parent->entries.find(name_of(path));
    return found == parent->entries.end() ? nullptr : found->second.node;
  }

  [[nodiscard]] std::shared_ptr<Node> existing(const std::string& path) const {
    auto node = find(path);
    if (!node) throw SystemError(ENOENT, cat("cannot find ", label(path)));
    return node;
  }

  void change(const std::string& path, Node::Naming naming) {
    const auto parent = existing(parent_of(path));
    naming.apply(parent->entries);
    parent->namings.push_back(std::move(naming));
  }

  void add(const std::string& path, const std::shared_ptr<Node>& node, const std::string& old_name = "") {
    change(path, {old_name, name_of(path), {node, ++volume.names_made_, process.get()}});
  }

  std::string root_ = "/simulated";
};

class Volume::OpenFile final : public File {
 public:
  OpenFile(std::shared_ptr<Mount> mount, std::shared_ptr<Node> node, std::string path)
      : mount_(std::move(mount)),
        node_(std::move(node)),
        path_(std::move(path)),
        label_(mount_->label(path_)) {}

  [[nodiscard]] const std::string& label() const override { return label_; }
  [[nodiscard]] bool is_direct() const override { return false; }
  void stop_direct() override {}

  std::uint64_t size() override {
    const auto lock = mount_->enter();
    return node_->bytes.size();
  }

  std::int64_t read_some(std::uint64_t offset, std::span<std::byte> out) override {
    const std::lock_guard lock(mount_->volume.mutex_);
    if (mount_->process->dead) return -ECANCELED;
    if (offset >= node_->bytes.size()) return 0;
    constexpr std::size_t kLongestRead = 7001;
    return static_cast<std::int64_t>(
        node_->bytes.copy(reinterpret_cast<char*>(out.data()), std::min(out.size(), kLongestRead), offset));
  }

  std::int64_t write_some(std::uint64_t offset, std::span<const std::byte> in) override {
    const std::lock_guard lock(mount_->volume.mutex_);
    const int answer = mount_->ask("write", path_);
    if (answer > 0) return -answer;
    // Half at a time, so that their number does not hang on a length that differs between replays.
    const std::size_t size = mount_->volume.timing_() % 4 == 0 && in.size() > 64 ? in.size() / 2 : in.size();
    if (answer == 0) write({offset, {reinterpret_cast<const char*>(in.data()), size}});
    return static_cast<std::int64_t>(size);
  }

  bool preallocate(std::uint64_t size_bytes) override {
    const auto lock = mount_->enter();
    if (size_bytes > node_->bytes.size()) write({size_bytes, {}});
    return true;
  }

  void truncate(std::uint64_t size_bytes) override {
    const auto lock = mount_->enter();
    if (mount_->proceeds("truncate", path_)) write({size_bytes, {}});
  }

  void sync() override {
    const auto lock = mount_->enter();
    const int answer = mount_->ask("sync", path_);
    if (answer == kPretend) return;
    if (answer > 0 && !mount_->process->dead) node_->writes.clear();
    if (answer > 0) throw SystemError(answer, "cannot sync " + label_);
    for (const Node::Write& write : std::exchange(node_->writes, {})) write.apply(node_->synced_bytes);
  }

  void close() override {
    const auto lock = mount_->enter();
    mount_->proceeds("close", path_);
  }

 private:
  void write(Node::Write write) {
    write.apply(node_->bytes);
    node_->writes.push_back(std::move(write));
  }

  std::shared_ptr<Mount> mount_;
  std::shared_ptr<Node> node_;
  std::string path_;
  std::string label_;
};

class Volume::Queue final : public IoQueue {
 public:
  void submit(const IoRequest& request) override { requests_.push_back(request); }

  std::optional<IoResult> reap(bool wait) override {
    if (requests_.empty() || (!wait && order_() % 2 == 0)) return std::nullopt;
    std::swap(requests_[order_() % requests_.size()], requests_.back());
    const auto [file, write, offset, data, tag] = requests_.back();
    requests_.pop_back();
    return IoResult{tag, write ? file->write_some(offset, data) : file->read_some(offset, data)};
  }

 private:
  std::vector<IoRequest> requests_;
  std::minstd_rand order_;
};

class Volume::Lock final : public FileLock {
 public:
  Lock(std::shared_ptr<Mount> mount, std::shared_ptr<Node> node)
      : mount_(std::move(mount)), node_(std::move(node)) {
    node_->locker = mount_->process;
  }
  ~Lock() override {
    const std::lock_guard lock(mount_->volume.mutex_);
    if (!mount_->process->dead) node_->locker.reset();
  }

  [[nodiscard]] bool enforced() const override { return true; }
  std::uint64_t swap_note(std::uint64_t note) override {
    const auto lock = mount_->enter();
    return std::exchange(node_->note, note);
  }

 private:
  std::shared_ptr<Mount> mount_;
  std::shared_ptr<Node> node_;
};

std::unique_ptr<File> Volume::Mount::open(const std::string& path, bool /*direct*/) {
  const auto lock = enter();
  const auto node = find(path);
  return node ? std::make_unique<OpenFile>(shared_from_this(), node, path) : nullptr;
}

std::unique_ptr<File> Volume::Mount::create(const std::string& path, bool /*direct*/) {
  const auto lock = enter();
  if (find(path)) throw SystemError(EEXIST, cat("cannot create ", label(path)));
  const auto node = std::make_shared<Node>();
  if (proceeds("create", path)) add(path, node);
  return std::make_unique<OpenFile>(shared_from_this(), node, path);
}

std::unique_ptr<IoQueue> Volume::Mount::make_queue(unsigned /*depth*/) { return std::make_unique<Queue>(); }

std::unique_ptr<FileLock> Volume::Mount::try_lock(const std::string& path) {
  const auto lock = enter();
  if (!find(path)) create(path, false);
  const auto node = existing(path);
  return node->locker && !node->locker->dead ? nullptr : std::make_unique<Lock>(shared_from_this(), node);
}

Volume::Volume(std::uint64_t seed) : fate_(seed), timing_(seed), root_(std::make_shared<Node>(Node{true})) {}

std::shared_ptr<Volume::Process> Volume::start_process(bool lags) {
  const std::lock_guard lock(mutex_);
  auto process = std::make_shared<Process>(Process{false, lags, names_made_});
  std::erase_if(processes_, [](const auto& known) { return known.expired(); });
  processes_.push_back(process);
  return process;
}

std::shared_ptr<Disk> Volume::mount(const std::shared_ptr<Process>& process) {
  return std::make_shared<Mount>(*this, process);
}

void Volume::cut_power() {
  const std::lock_guard lock(mutex_);
  for (const auto& known : processes_) {
    if (const auto process = known.lock()) process->dead = true;
  }
  constexpr std::array kKeptPercent{0, 50, 50, 90};
  settle(*root_, kKeptPercent[fate_() % kKeptPercent.size()]);
}

void Volume::settle(Node& node, int keep_percent) {
  const auto keeps = [&] { return std::cmp_less(fate_() % 100, keep_percent); };
  for (const Node::Naming& naming : std::exchange(node.namings, {})) {
    if (keeps()) naming.apply(node.synced_entries);
  }
  for (Node::Write& write : std::exchange(node.writes, {})) {
    if (!keeps()) continue;
    if (!keeps() && !write.bytes.empty()) write.bytes.resize(1 + fate_() % write.bytes.size());
    write.apply(node.synced_bytes);
  }
  node.entries = node.synced_entries;
  node.bytes = node.synced_bytes;
  std::map<std::uint64_t, Node*> by_age;
  for (const auto& [name, entry] : node.entries) by_age[entry.number] = entry.node.get();
  for (const auto& [number, child] : by_age) settle(*child, keep_percent);
}

}  // namespace ckptd::test
