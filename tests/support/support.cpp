#include "tests/support/support.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "common/ipc/socket.hpp"
#include "common/os/fail.hpp"
#include "common/state/strides.hpp"
#include "common/state/tree.hpp"

namespace ckptd::test {
namespace {

std::filesystem::path make_temporary_directory() {
  std::string path = std::filesystem::temp_directory_path() / "ckptd-test-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) fail_errno("cannot create ", path);
  return path;
}

std::string digest(const Bytes& bytes) { return format_hex(std::hash<std::string_view>()(as_text(bytes))); }

}  // namespace

TempDir::TempDir() : root(make_temporary_directory()) {}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(root, ignored);
}

Daemon::Daemon(std::string_view config) {
  write_file(root / "ckptd.toml", "daemon.log_level = 'warning'\n" + std::string(config));
  ::setenv("CKPTD_SOCKET", (root / "ckptd.sock").c_str(), 1);
  ::setenv("CKPTD_CONFIG", (root / "ckptd.toml").c_str(), 1);
  start();
}

Daemon::~Daemon() { kill(); }

void Daemon::restart() {
  kill();
  start();
}

void Daemon::start() {
  pid_ = ::fork();
  if (pid_ < 0) fail_errno("cannot fork");
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);  // a test that crashes leaves no daemon behind
    ::execl(CKPTD_DAEMON_PROGRAM, CKPTD_DAEMON_PROGRAM, nullptr);
    ::_exit(127);
  }
  while (!connect_socket(root / "ckptd.sock")) {
    if (::waitpid(pid_, nullptr, WNOHANG) != 0) fail(ErrorCode::daemon, "the daemon did not start");
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void Daemon::kill() const {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

Thrown thrown_by(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return {error.code(), error.what()};
  }
  return {};
}

std::string dump(const Value& value) {
  std::string text = cat(value.tag(), "<", kind_name(value.kind()), " ");
  if (value.is(Value::Kind::dict)) {
    for (const auto& [key, child] : value.as_dict()) text += cat(dump(key), dump(child), "\n");
  } else if (value.is(Value::Kind::list)) {
    for (const Value& child : value.as_list()) text += dump(child);
  } else if (value.is(Value::Kind::tensor)) {
    const Tensor& tensor = value.as_tensor();
    Bytes bytes(tensor.size_bytes());
    Strided(tensor, {}).gather(static_cast<const std::byte*>(tensor.data), 0, bytes);
    text += cat(value_text(value), tensor.device, tensor.requires_grad ? " grad " : " ", digest(bytes));
  } else if (value.is(Value::Kind::bytes)) {
    text += digest(value.as_bytes());
  } else if (value.is(Value::Kind::real)) {
    text += format_hex(std::bit_cast<std::uint64_t>(value.as_real()));
  } else {
    text += value_text(value);
  }
  return text + ">";
}

Bytes random_bytes(Random& random, std::size_t size) {
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(bytes.data() + at, &word, std::min<std::size_t>(8, size - at));
  }
  return bytes;
}

Tensor random_tensor(Random& random, DType dtype, Shape shape) {
  Tensor tensor = Tensor::zeros(dtype, std::move(shape));
  std::ranges::copy(random_bytes(random, tensor.size_bytes()), bytes_of(tensor).begin());
  return tensor;
}

Tensor random_weights(Random& random, std::int64_t count) {
  Tensor tensor = random_tensor(random, DType::float32, {count});
  auto* words = static_cast<std::uint32_t*>(tensor.data);
  for (std::int64_t i = 0; i < count; ++i) words[i] = (words[i] & 0x81ffffff) | 0x3c000000;
  return tensor;
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

}  // namespace ckptd::test
