#include "common/state/key_set.hpp"

#include <algorithm>

#include "common/os/fail.hpp"
#include "common/state/tree.hpp"

namespace ckptd {

KeySet::KeySet(std::span<const std::string> keys) {
  for (const std::string& key : keys)
    keys_.push_back({key.substr(0, key.find_last_not_of('/') + 1), keys_.size()});
  if (keys_.empty()) keys_.push_back({"", 0});
  std::ranges::stable_sort(keys_, {}, &Key::text);
  const auto same = [](const Key& a, const Key& b) { return a.text == b.text; };
  keys_.erase(std::unique(keys_.begin(), keys_.end(), same), keys_.end());
  found_.resize(keys_.size());
}

// The keys of `range` agree in their first `offset` bytes. These are the ones that go on with `more`.
KeySet::Range KeySet::continuing(Range range, std::size_t offset, std::string_view more) const {
  const auto part = [&](const Key& key) { return std::string_view(key.text).substr(offset, more.size()); };
  // Keys mostly share their components, and then need no search.
  if (range.begin == range.end || (part(keys_[range.begin]) == more && part(keys_[range.end - 1]) == more))
    return range;
  const Key* const end = keys_.data() + range.end;
  const Key* const first =
      std::partition_point(keys_.data() + range.begin, end, [&](const Key& key) { return part(key) < more; });
  std::ptrdiff_t reach = 1;  // most matches are few, so their end is sought near their start
  while (reach < end - first && part(first[reach]) == more) reach *= 2;
  const Key* const last = std::partition_point(first + reach / 2, first + std::min(reach, end - first),
                                               [&](const Key& key) { return part(key) == more; });
  return {static_cast<std::size_t>(first - keys_.data()), static_cast<std::size_t>(last - keys_.data())};
}

KeySet::Range KeySet::starting_with(std::string_view path, char separator) const {
  return continuing(continuing({0, keys_.size()}, 0, path), path.size(), {&separator, 1});
}

KeySet::Range KeySet::below(std::string_view path) const {
  return path.empty() ? Range{0, keys_.size()} : starting_with(path, '/');
}

std::vector<std::size_t> KeySet::covering(std::string_view path) const {
  std::vector<std::size_t> hits;
  Range range{0, keys_.size()};
  for (std::size_t done = 0; range.begin < range.end;) {
    if (keys_[range.begin].text.size() == done) hits.push_back(range.begin++);
    if (done == path.size()) break;
    const std::size_t next = std::min(path.find_first_of("/.", done + 1), path.size());
    range = continuing(range, done, path.substr(done, next - done));
    done = next;
  }
  return hits;
}

bool KeySet::covers(std::string_view path) const { return keys_[0].text.empty() || !covering(path).empty(); }

bool KeySet::leads_to_key(std::string_view path) const {
  const Range range = below(path);
  return range.begin < range.end;
}

bool KeySet::holds_all(std::string_view path) const {
  const Range range = starting_with(path, '/');
  return range.end - range.begin + (keys_[0].text == path ? 1 : 0) == keys_.size();
}

bool KeySet::touches(std::string_view path) const {
  if (covers(path) || leads_to_key(path)) return true;
  const Range range = starting_with(path, '.');
  return range.begin < range.end;
}

bool KeySet::note_found(std::string_view path) {
  const std::vector<std::size_t> hits = covering(path);
  for (const std::size_t index : hits) found_[index] = true;
  return keys_[0].text.empty() || !hits.empty();
}

void KeySet::note_found_below(std::string_view path) {
  const Range range = below(path);
  for (std::size_t index = range.begin; index < range.end; ++index) found_[index] = true;
}

void KeySet::require_all_found() const {
  const Key* first = nullptr;
  for (std::size_t index = 0; index < keys_.size(); ++index) {
    if (!found_[index] && (first == nullptr || keys_[index].position < first->position))
      first = &keys_[index];
  }
  if (first != nullptr)
    fail(ErrorCode::not_found, "the checkpoint has nothing at ", path_label(first->text),
         ". `ckpt show` lists its paths");
}

}  // namespace ckptd
