// The part of Client that has to do with the run's remote. Only rank 0's daemon talks to that.

#include "common/os/system.hpp"
#include "libclient/api/client.hpp"
#include "store/format/catalog.hpp"
#include "store/format/files.hpp"

namespace ckptd {

Catalog read_catalog(Disk& disk) {
  auto catalog = Catalog::read(disk);
  if (!catalog) {
    fail(ErrorCode::io, disk.label(paths::kCatalog),
         " is missing or damaged, so what the remote holds is not known. Open the run again");
  }
  return std::move(*catalog);
}

bool Client::remote_holds_checkpoints() const {
  if (!mirrored_) return false;
  const Catalog catalog = read_catalog(*disk_);
  return !catalog.whole.empty() || !catalog.damaged.empty();
}

std::vector<CheckpointInfo> Client::history() const {
  if (!mirrored_) return read_history(*disk_);
  std::vector<CheckpointInfo> infos;
  for (const auto& [id, entry] : with_remote(History::read(*disk_).entries, read_catalog(*disk_)))
    infos.push_back(entry.record.info(disk_->root(), entry.marks));
  return infos;
}

std::optional<CheckpointInfo> Client::latest() const {
  if (!mirrored_) return read_latest(*disk_);
  auto infos = history();
  return infos.empty() ? std::nullopt : std::optional(std::move(infos.back()));
}

// The daemon answers about once a second, so no rank waits long in a collective, however long the fetch is.
FetchOutcome Client::fetch(const CheckpointId& id) {
  const protocol::Fetch request{id, random_u64()};
  const std::string what = cat("step ", id.step, " to be fetched from the remote");
  Deadline deadline = session_->deadline();
  std::optional<FetchOutcome> outcome;
  while (!outcome) {
    group_.together([&] {
      if (group_.rank() != 0) return;
      try {
        deadline.check(control_page(*session_->control()).progress, what);
        auto answer = session_->request(request, what);
        if (std::holds_alternative<protocol::Retry>(answer.body)) return;
        const auto& fetched = answer_of<protocol::Fetched>(answer);
        outcome = {fetched.is_new, fetched.changed};
      } catch (const CorruptCheckpoint& error) {
        outcome = {.fault = error.what()};
      } catch (const Error& error) {
        if (error.code() != ErrorCode::not_found) throw;
        session_->check();
        outcome = {.gone = true};
      }
    });
    outcome = group_.share(outcome);
  }
  return *outcome;
}

void Client::wait_for_upload(const std::optional<CheckpointId>& finished_at) {
  try {
    session_->request(protocol::Upload{finished_at}, "the upload to the remote");
  } catch (const Error& error) {
    fail(error.code(), "the run is closed and durable in ", in_quotes(disk_->root()),
         ", but its upload failed: ", error.what());
  }
}

}  // namespace ckptd
