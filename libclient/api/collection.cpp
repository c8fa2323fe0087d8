#include "ckptd/collection.hpp"

#include <set>

#include "common/state/json.hpp"
#include "libclient/api/sweep.hpp"
#include "libclient/session/admin.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"

namespace ckptd {
namespace {

std::vector<Collection::Item> named(const std::string& prefix,
                                    const std::vector<std::shared_ptr<Trainer>>& trainers) {
  std::vector<Collection::Item> items;
  for (const auto& trainer : trainers) {
    if (!trainer) fail(ErrorCode::invalid_argument, "a trainer is null");
    items.emplace_back(prefix + trainer->run_id(), trainer);
  }
  return items;
}

bool is_directory(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

}  // namespace

void check_run_ids(const std::vector<std::string>& ids) {
  std::set<std::string_view> seen;
  for (const std::string& id : ids) {
    const std::string parts = cat('/', id, '/');
    if (parts.find("//") != std::string::npos) {
      fail(ErrorCode::invalid_argument, "the run id ", in_quotes(id), " of trainer ", seen.size() + 1,
           " is empty or has an empty part");
    }
    if (parts.find("/../") != std::string::npos || parts.find("/./") != std::string::npos ||
        id.find('\0') != std::string::npos) {
      fail(ErrorCode::invalid_argument, "the run id ", in_quotes(id),
           " does not name a directory below the collection's");
    }
    if (!seen.insert(id).second)
      fail(ErrorCode::invalid_argument, "two trainers have the run id ", in_quotes(id));
  }
}

bool is_cached(const std::filesystem::path& directory, const Value& settings) {
  if (!ckptd::is_directory(directory)) return false;
  const auto disk = open_disk(directory);
  const auto run = RunFile::read(*disk);
  if (!run || !run->finished_at || !disk->exists(paths::record(*run->finished_at))) return false;
  return settings.is(Value::Kind::none) ||
         json_differences(run->settings, from_json(bounded_json(settings, "settings"))).empty();
}

void free_ring(const std::filesystem::path& directory) {
  if (ckptd::is_directory(directory)) admin::release_ring(directory);
}

Collection::Collection(std::filesystem::path root, const std::vector<std::shared_ptr<Trainer>>& trainers,
                       bool retain_models_in_memory)
    : root_(std::move(root)), retain_models_in_memory_(retain_models_in_memory) {
  add(named("", trainers));
}

Collection& Collection::add(std::vector<Item> more) {
  auto ids = keys();
  for (const auto& [id, trainer] : more) ids.push_back(id);
  check_run_ids(ids);
  items_.insert(items_.end(), more.begin(), more.end());
  return *this;
}

Collection& Collection::merge(std::shared_ptr<Trainer> trainer) {
  return add(named("", {std::move(trainer)}));
}
Collection& Collection::merge(const Suite& suite) { return add(named(suite.name + '/', suite.trainers)); }
Collection& Collection::merge(const Collection& other) { return add(other.items_); }

std::vector<std::string> Collection::train(bool use_cache) {
  std::vector<std::string> trained;
  for (const auto& [id, trainer] : items_) {
    const auto directory = root_ / id;
    if (!use_cache || !is_cached(directory, trainer->settings())) {
      trainer->train(directory, use_cache);
      trained.push_back(id);
    }
    if (retain_models_in_memory_) continue;
    trainer->unload_model();
    free_ring(directory);
  }
  return trained;
}

std::vector<std::string> Collection::keys() const {
  std::vector<std::string> ids;
  for (const auto& [id, trainer] : items_) ids.push_back(id);
  return ids;
}

std::vector<std::shared_ptr<Trainer>> Collection::values() const {
  std::vector<std::shared_ptr<Trainer>> trainers;
  for (const auto& [id, trainer] : items_) trainers.push_back(trainer);
  return trainers;
}

std::shared_ptr<Trainer> Collection::get_trainer(const std::string& id) const {
  for (const auto& [known, trainer] : items_) {
    if (known == id) return trainer;
  }
  fail(ErrorCode::not_found, "the collection has no trainer with the run id ", in_quotes(id));
}

}  // namespace ckptd
