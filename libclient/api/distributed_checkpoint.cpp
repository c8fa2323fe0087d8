#include "ckptd/shards.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/files.hpp"
#include "store/format/history.hpp"
#include "store/format/layout.hpp"
#include "store/format/run_path.hpp"

namespace ckptd {

DistributedCheckpoint DistributedCheckpoint::open(const std::filesystem::path& path) {
  std::filesystem::path directory = absolute_path(path);
  if (directory.filename() == "metadata.json") directory = directory.parent_path();
  const auto id = CheckpointId::parse(directory.filename().string());
  const bool is_checkpoint = id && directory.parent_path().filename() == paths::kCheckpoints;
  const std::filesystem::path run = is_checkpoint ? directory.parent_path().parent_path() : directory;
  check_run_path(run);
  const auto disk = open_disk(run);
  const auto record = is_checkpoint ? read_record(*disk, *id) : newest_record(*disk);
  if (!record) fail(ErrorCode::not_found, "there is no checkpoint in ", in_quotes(directory.native()));

  DistributedCheckpoint checkpoint{std::filesystem::path(disk->root()) / paths::checkpoint(record->id),
                                   record->id.step, record->size_of_job()};
  read_layout(*disk, *record, checkpoint);
  return checkpoint;
}

}  // namespace ckptd
