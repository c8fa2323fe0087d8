#include "libclient/api/open.hpp"

#include "common/os/system.hpp"
#include "libclient/cuda/release.hpp"
#include "libclient/session/opening.hpp"
#include "libclient/session/socket_session.hpp"
#include "store/disk/probe.hpp"

namespace ckptd {
namespace {

// Remembers this process's handle on a directory, and returns the one before it.
std::shared_ptr<Client> swap_handle(const DirectoryId& directory, std::uint32_t rank,
                                    const std::shared_ptr<Client>& client) {
  static Mutex mutex;
  static auto& handles = *new std::map<std::pair<DirectoryId, std::uint32_t>, std::weak_ptr<Client>>;
  const Lock lock(mutex);
  std::erase_if(handles, [](const auto& item) { return item.second.expired(); });
  return std::exchange(handles[{directory, rank}], client).lock();
}

}  // namespace

std::shared_ptr<Client> open_client(const std::filesystem::path& directory, Options options,
                                    const HostInfo& host) {
  if (!options.on_warning) options.on_warning = warn_on_stderr;
  options.on_wait = [hook = std::move(options.on_wait)] {
    if (hook) hook();
    Group::keep_alive();
  };
  const auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  Group group(rank, world_size, options.all_reduce_max, options.on_wait, host.job_timeout_s);
  protocol::Open request;
  Fd fd;
  std::shared_ptr<Disk> disk;
  group.together([&] {
    const std::string path = absolute_path(directory);
    request = open_request(path, options);
    if (options.mesh) check_mesh({options.mesh->axis_names, options.mesh->axis_sizes});
    fd = make_run_directory(path);
    disk = open_disk(duplicate(fd.get()), path);
    if (const auto older = swap_handle(disk->identity(), group.rank(), nullptr)) older->close_quietly();
  });
  cuda::postpone_releases(false);  // a job that opens a run no longer hangs
  const auto shared_fd = std::make_shared<Fd>(std::move(fd));
  Surroundings around{
      .inquire =
          [&](const protocol::Inquire& inquiry) {
            return SocketSession::inquire(inquiry, host.daemon_program, options.on_wait);
          },
      .connect =
          [shared_fd, program = host.daemon_program, on_wait = options.on_wait](protocol::Open open) {
            return std::make_unique<SocketSession>(duplicate(shared_fd->get()), std::move(open), program,
                                                   on_wait);
          },
      .connect_transport = host.connect_transport,
      .check_file_system =
          [&](std::uint32_t ranks) { require_file_system(shared_fd->get(), request.path, ranks); }};
  auto client = join_attempt(disk, std::move(group), request, options, around);
  swap_handle(disk->identity(), rank, client);
  return client;
}

}  // namespace ckptd
