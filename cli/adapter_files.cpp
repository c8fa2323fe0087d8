#include "cli/adapter_files.hpp"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "common/os/limits.hpp"
#include "common/state/json.hpp"
#include "store/format/files.hpp"
#include "store/format/run_path.hpp"

namespace ckptd::cli {
namespace {

namespace fs = std::filesystem;

std::string text_in(const Value& object, std::string_view key) {
  const Value* found = object.find(key);
  return found != nullptr && found->is(Value::Kind::string) ? found->as_string() : "";
}

// Empty for anything but a small file.
std::string small_file(Disk& disk, const fs::path& name) {
  constexpr std::size_t kLargest = 64 * kKiB;
  std::error_code error;
  if (!fs::is_regular_file(disk.root() / name, error)) return {};
  try {
    return read_file(disk, name, kLargest).value_or("");
  } catch (const Error&) {
    return {};
  }
}

// None unless it is the folder of a save of that call.
Value marker_of(Disk& disk, const fs::path& name, const std::string& call) {
  try {
    Value marker = from_json(small_file(disk, name / kTrainerMarker));
    return text_in(marker, "kind") == "saved" && text_in(marker, "call") == call ? marker : Value();
  } catch (const Error&) {
    return {};
  }
}

bool is_folder_of(Disk& disk, const fs::path& name, const Record& record) {
  const Value marker = marker_of(disk, name, text_in(record.metadata, "call"));
  const Value* step = marker.find("step");
  return step != nullptr && step->is(Value::Kind::integer) && step->as_int() == record.id.step;
}

bool is_pointer_to(Disk& disk, const fs::path& name, const Record& record) {
  // A pointer counts the folders up to its run, so a link's target must lie beside the link.
  std::error_code error;
  const fs::path path = disk.root() / name;
  return fs::equivalent(fs::canonical(path, error).parent_path(), path.parent_path(), error) &&
         small_file(disk, name)
                 .find(cat(R"(ckptd-pointer-1:{"token": ")", text_in(record.metadata, "token"), '"')) !=
             std::string::npos;
}

bool refers_to(Disk& disk, const fs::path& name, const Record& record) {
  if (!text_in(record.metadata, "token").empty()) return is_pointer_to(disk, name, record);
  const Value* saved = record.metadata.find("saved");
  return saved != nullptr && saved->is(Value::Kind::boolean) && saved->as_bool() &&
         is_folder_of(disk, name, record);
}

void sync_path(const fs::path& path) {
  const Fd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd || ::fsync(fd.get()) != 0) fail_errno("cannot sync ", in_quotes(path.native()));
}

}  // namespace

std::vector<std::string> copy_adapter_files(const fs::path& from, const Record& record, const fs::path& to) {
  const auto source = open_disk(from);
  const auto listed = source->list(".");
  std::set<fs::path> names(listed.begin(), listed.end());
  if (const fs::path own = fs::path(text_in(record.metadata, "file")).lexically_normal();
      !own.empty() && own.is_relative() && *own.begin() != "..")
    names.insert(own);
  std::vector<std::string> copied;
  for (const fs::path& name : names) {
    std::error_code error;
    if (name.native().starts_with('.') || fs::exists(to / name, error) || !refers_to(*source, name, record))
      continue;
    fs::create_directories((to / name).parent_path(), error);
    if (!error) fs::copy(from / name, to / name, fs::copy_options::recursive, error);
    if (error && error != std::errc::no_such_file_or_directory)
      throw SystemError(error.value(), "cannot copy " + source->label(name));
    // A live job may have removed or replaced it meanwhile.
    if (error || !refers_to(*source, name, record)) {
      fs::remove_all(to / name, error);
      continue;
    }
    if (fs::is_directory(to / name)) {
      for (const auto& entry : fs::recursive_directory_iterator(to / name)) sync_path(entry.path());
    }
    for (fs::path at = to / name; at != to; at = at.parent_path()) sync_path(at);
    copied.push_back(name);
  }
  return copied;
}

std::string find_trainer_config(const fs::path& run, const Record& record) {
  const std::string call = text_in(record.metadata, "call");
  if (call.empty() || run.filename() != kAdapterRun) return {};
  // A snapshot between saves has no folder of its own, but one call of `train` has one model.
  const auto folder = open_disk(run.parent_path());
  std::string found;
  for (const fs::path name : folder->list(".")) {
    const fs::path config = run.parent_path() / name / "config.json";
    std::error_code error;
    if (marker_of(*folder, name, call).is(Value::Kind::none) || !fs::is_regular_file(config, error)) continue;
    if (is_folder_of(*folder, name, record)) return config;
    found = config;
  }
  return found;
}

}  // namespace ckptd::cli
