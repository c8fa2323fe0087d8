#include "libclient/restore/restore.hpp"

#include "libclient/session/opening.hpp"
#include "store/format/run_path.hpp"

namespace ckptd {

Restored load_tree(const std::filesystem::path& directory, const Value* into, const RestoreOptions& options,
                   const Warn& warn, const std::function<void()>& on_wait) {
  check_run_path(absolute_path(directory));
  const auto disk = open_disk(absolute_path(directory));
  auto [rank, world_size] = place_in_job(options.rank, options.world_size);
  if (options.rank && !options.world_size) world_size = 0;
  return load_tree({*disk, Group(), {rank, world_size}, warn, on_wait}, into, options);
}

Restored load_tree(const RestoreContext& context, const Value* into, const RestoreOptions& options) {
  auto recovered = recover(context, into, options);
  if (!recovered) fail(ErrorCode::not_found, "there is no checkpoint in ", in_quotes(context.disk.root()));
  return std::move(recovered->restored);
}

}  // namespace ckptd
