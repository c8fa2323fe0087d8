#include "store/commit/joint_cache.hpp"

#include "store/commit/joint.hpp"
#include "store/format/files.hpp"

namespace ckptd {

std::shared_ptr<const JointCache::Committed> JointCache::committed(Disk& disk, const CheckpointId& id) {
  return committed_.of(read_record_text(disk, id), [&](const std::string& text) {
    auto parsed = std::make_shared<Committed>();
    parsed->record = parse_record_of(disk, id, text);
    parsed->summary = parsed->record.summary();
    return parsed;
  });
}

std::shared_ptr<const ParentCheckpoint> JointCache::parent(Disk& disk, const CheckpointId& id) {
  return parent_.of(read_record_text(disk, id), [&](const std::string& text) {
    return std::make_shared<ParentCheckpoint>(parse_record_of(disk, id, text));
  });
}

std::shared_ptr<const JointCache::Shares> JointCache::shares(Disk& disk, const CheckpointId& id) {
  const std::string path = paths::assignment(id);
  return shares_.of(read_file(disk, path, limits::kManifestBytes), [&](const std::string& bytes) {
    const Assignment assignment = Assignment::parse(bytes, disk.label(path));
    auto parsed = std::make_shared<Shares>(Shares{assignment.nonce, assignment.parent});
    for (const auto& [hash, rank] : assignment.lenders) parsed->lenders.emplace(hash, rank);
    return parsed;
  });
}

}  // namespace ckptd
