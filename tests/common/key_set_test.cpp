#include "common/state/key_set.hpp"

#include <algorithm>
#include <random>

#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

bool has_prefix(const std::string& path, const std::string& key) {
  return key.empty() || path == key || path.starts_with(key + '/') || path.starts_with(key + '.');
}

TEST_CASE("A set of keys answers as a comparison with each key does", "[keys]") {
  Random random(7);
  const auto word = [&random] {
    std::string text;
    for (auto size = random() % 6; size > 0; --size) text += "ab/.-\xe9"[random() % 6];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::string> keys(1 + random() % (round % 2 == 0 ? 4 : 40));
    std::ranges::generate(keys, word);
    KeySet set(keys);
    for (std::string& key : keys) key.erase(key.find_last_not_of('/') + 1);
    const std::string path = random() % 2 == 0 ? word() : (keys[0] + word()).substr(0, random() % 8);
    CAPTURE(keys, path);
    const auto covers = [&](const std::string& key) { return has_prefix(path, key); };
    const auto within = [&](const std::string& key) { return key.starts_with(path + '/'); };
    CHECK(set.covers(path) == std::ranges::any_of(keys, covers));
    CHECK(set.leads_to_key(path) == (path.empty() || std::ranges::any_of(keys, within)));
    CHECK(set.holds_all(path) ==
          std::ranges::all_of(keys, [&](const std::string& key) { return key == path || within(key); }));
    CHECK(set.touches(path) == std::ranges::any_of(keys, [&](const std::string& key) {
            return covers(key) || has_prefix(key, path);
          }));
    CHECK(set.note_found(path) == set.covers(path));
    if (std::ranges::all_of(keys, covers)) {
      CHECK_NOTHROW(set.require_all_found());
    } else {
      CHECK_THROWS_AS(set.require_all_found(), Error);
    }
  }
}

}  // namespace
}  // namespace ckptd::test
