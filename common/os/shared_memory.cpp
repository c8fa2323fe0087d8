#include "common/os/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <boost/interprocess/mapped_region.hpp>

#include "common/os/fail.hpp"
#include "common/os/limits.hpp"
#include "common/os/system.hpp"

namespace ckptd {
namespace {

namespace ipc = boost::interprocess;

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

constexpr std::uint64_t kHugePageBytes = 2 * kMiB;
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, since Linux 5.14
constexpr int kCollapse = 25;      // MADV_COLLAPSE, since Linux 6.1

struct Mappable {
  int fd;
  [[nodiscard]] ipc::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

struct stat stat_of(int fd) {
  struct stat info {};
  if (::fstat(fd, &info) != 0) fail_errno("cannot inspect shared memory");
  return info;
}

// Addresses for a mapping to replace. A huge page can be mapped whole only at a multiple of its size.
std::byte* reserve_aligned(std::size_t size) {
  void* room = ::mmap(nullptr, size + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) fail_errno("cannot map ", format_bytes(size), " of shared memory");
  const auto address = reinterpret_cast<std::uintptr_t>(room);
  const std::size_t lead = round_up(address, kHugePageBytes) - address;
  const std::size_t used = round_up(size, ::getpagesize());
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (lead > 0) ::munmap(room, lead);
  ::munmap(start + used, kHugePageBytes - lead);
  return start;
}

// Most systems leave huge pages off for shared memory unless it asks, so the general switch decides.
bool offers_huge_pages() {
  static const std::string setting = read_system_file("/sys/kernel/mm/transparent_hugepage/enabled");
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}

}  // namespace

std::uint64_t inode_of(int fd) { return stat_of(fd).st_ino; }

SharedMemory SharedMemory::create(const std::string& name, std::uint64_t size_bytes) {
  Fd fd(::memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ::ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0 ||
      ::fcntl(fd.get(), F_ADD_SEALS, kSeals) != 0) {
    fail_errno("cannot create ", format_bytes(size_bytes), " of shared memory");
  }
  return SharedMemory(std::move(fd));
}

SharedMemory::SharedMemory(Fd fd, Access access) : fd_(std::move(fd)) {
  const struct stat info = stat_of(fd_.get());
  const int seals = ::fcntl(fd_.get(), F_GET_SEALS);
  const auto size = static_cast<std::size_t>(info.st_size);
  if (seals < 0 || (seals & kSeals) != kSeals || size < kBlockBytes || size > 2 * limits::kStateBytes) {
    fail(ErrorCode::daemon, "received a descriptor that is not sealed shared memory");
  }
  inode_ = info.st_ino;
  std::byte* address = reserve_aligned(size);
  try {
    region_ = std::make_unique<ipc::mapped_region>(
        Mappable{fd_.get()}, access == Access::read_only ? ipc::read_only : ipc::read_write, 0, size, address,
        MAP_FIXED);
  } catch (const ipc::interprocess_exception& error) {
    ::munmap(address, size);
    throw SystemError(error.get_native_error(), cat("cannot map ", format_bytes(size), " of shared memory"));
  }
  ::madvise(region_->get_address(), size, MADV_DONTFORK);
  ::madvise(region_->get_address(), size, MADV_DONTDUMP);
  ::madvise(region_->get_address(), size, MADV_HUGEPAGE);
  if (access == Access::read_only) fd_ = Fd();
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept = default;
SharedMemory::~SharedMemory() = default;

std::span<std::byte> SharedMemory::bytes() const {
  return {static_cast<std::byte*>(region_->get_address()), region_->get_size()};
}

void SharedMemory::commit_pages(std::uint64_t offset, std::uint64_t size_bytes) const {
  // A huge page is made from a range that has a small one already. After one refusal the rest are not tried,
  // since each try may compact memory.
  for (std::uint64_t at = round_up(offset, kHugePageBytes);
       offers_huge_pages() && at + kHugePageBytes <= offset + size_bytes; at += kHugePageBytes) {
    if (::fallocate(fd_.get(), 0, static_cast<off_t>(at), 1) != 0) break;
    map_pages(at, kBlockBytes);
    if (::madvise(bytes().data() + at, kHugePageBytes, kCollapse) != 0 && errno != EAGAIN) break;
  }
  while (::fallocate(fd_.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(size_bytes)) != 0) {
    if (errno == EINTR) continue;
    if (errno == ENOSPC) errno = ENOMEM;
    fail_errno("cannot reserve ", format_bytes(bytes().size()), " of shared memory");
  }
  map_pages(offset, size_bytes);
}

void SharedMemory::map_pages(std::uint64_t offset, std::uint64_t size_bytes) const {
  // Shared memory needs no write faults, and read faults map many pages at a time.
  if (::madvise(bytes().data() + offset, size_bytes, kPopulateRead) == 0) return;
  for (std::uint64_t at = offset; at < offset + size_bytes; at += kBlockBytes) {  // kernels before 5.14
    static_cast<void>(*static_cast<volatile const unsigned char*>(static_cast<void*>(bytes().data() + at)));
  }
}

void SharedMemory::discard_pages() const {
  ::fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(bytes().size()));
}

}  // namespace ckptd
