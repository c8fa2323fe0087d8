#include "store/format/baseline.hpp"

#include <algorithm>

#include "common/os/limits.hpp"
#include "store/format/files.hpp"
#include "store/format/hash.hpp"

namespace ckptd {
namespace {

constexpr std::string_view kBaselineMagic = "ckptdbas";
constexpr const char* kBaselines = "baselines";

std::string baseline_path(std::uint32_t rank) { return cat(kBaselines, "/rank-", rank); }

}  // namespace

void write_baseline(Disk& disk, std::uint32_t rank, const Description& description,
                    const std::vector<std::uint32_t>& nonfinite) {
  // Two arrays may share a name, which then counts only if both are finite.
  HashSet excluded;
  for (const std::uint32_t index : nonfinite) excluded.insert(hash_of(description.arrays[index].name));
  std::vector<Hash> finite;
  for (const Array& array : description.arrays) {
    if (const Hash name = hash_of(array.name); !excluded.contains(name)) finite.push_back(name);
  }
  disk.make_directory(kBaselines);
  replace_hint(disk, baseline_path(rank), seal(kBaselineMagic, finite));
}

bool was_finite_at_first(Disk& disk, std::uint32_t rank, const Description& description,
                         const std::vector<std::uint32_t>& nonfinite) {
  HashSet names;
  for (const std::uint32_t index : nonfinite) names.insert(hash_of(description.arrays[index].name));
  const std::string path = baseline_path(rank);
  try {
    const auto bytes = read_file(disk, path, limits::kManifestBytes);
    return bytes && std::ranges::any_of(unseal<std::vector<Hash>>(kBaselineMagic, *bytes, path),
                                        [&names](const Hash& name) { return names.contains(name); });
  } catch (const CorruptCheckpoint&) {
    return false;
  }
}

}  // namespace ckptd
