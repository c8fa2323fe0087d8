#include "libclient/restore/restore.hpp"

#include <cstdio>

#include "libclient/session/opening.hpp"
#include "store/format/history.hpp"

namespace ckptd {

void warn_on_stderr(const std::string& message) {
  std::fprintf(stderr, "ckptd: warning: %s\n", message.c_str());
}

Restored load_tree(const std::filesystem::path& directory, const Value* into, const RestoreOptions& options,
                   const Warn& warn, const std::function<void()>& on_wait) {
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

std::vector<CheckpointInfo> read_history(Disk& disk) {
  std::vector<CheckpointInfo> infos;
  for (const auto& [id, entry] : History::read(disk).entries)
    infos.push_back(entry.record.info(disk.root(), entry.marks));
  return infos;
}

std::optional<CheckpointInfo> read_latest(Disk& disk) {
  const auto record = newest_record(disk);
  return record ? std::optional(record->info(disk.root(), read_marks(disk, record->id))) : std::nullopt;
}

std::string absolute_path(const std::filesystem::path& directory) {
  if (directory.empty() || directory.native().find('\0') != std::string::npos) {
    fail(ErrorCode::invalid_argument, in_quotes(directory.native()), " is not the name of a directory");
  }
  std::error_code error;
  const auto absolute = std::filesystem::absolute(directory, error);
  if (error) throw SystemError(error.value(), "cannot find the working directory");
  std::filesystem::path tidy;
  for (const auto& part : absolute) {
    if (!part.empty() && part != ".") tidy /= part;
  }
  return tidy;
}

}  // namespace ckptd
