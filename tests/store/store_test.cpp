// The real Archive on a real disk, and the formats that it writes.

#include <algorithm>
#include <cstring>

#include "ckptd/checkpointer.hpp"
#include "common/state/tree_codec.hpp"
#include "libclient/session/slot_loan.hpp"
#include "store/format/files.hpp"
#include "store/format/run_file.hpp"
#include "store/history/archive.hpp"
#include "store/history/verify.hpp"
#include "tests/support/dense_chunks.hpp"
#include "tests/support/lagging_disk.hpp"
#include "tests/support/support.hpp"

namespace ckptd::test {
namespace {

constexpr std::int64_t kChunkFloats = kChunkBytes / sizeof(float);

// A cap on writes that always binds, so that "auto" has time to code.
struct WriteCap : Pacer {
  bool would_wait() override { return true; }
};

struct Store : TempDir {
  Store() { restart(IoMode::automatic); }

  void restart(IoMode io) {
    disk = open_disk(open_directory(root), root, {.io = io});
    RunFile::read_or_create(*disk, "run", {}, 1);
    archive.emplace(disk);
    ++id.attempt;
  }

  Manifest commit(const Value& state, const WriteOptions& options) {
    FlatTree flat = flatten(state);
    const std::uint64_t size = place_arrays(flat, 0);
    const IoBuffer slot(size);
    for (std::size_t i = 0; i < flat.arrays.size(); ++i)
      std::memcpy(&slot.bytes()[flat.arrays[i].slot_offset], flat.sources[i]->data,
                  flat.arrays[i].size_bytes());
    ++id.step;
    const DenseChunks snapshot{{.id = id, .nonce = id.attempt, .data_bytes = size},
                               {flat.tree, flat.arrays, {}, "null"},
                               slot.bytes().first(size)};
    Manifest manifest = read_manifest(
        *disk, archive->lock(10).commit(snapshot, Cause::demanded, false, options, pacer).record);
    kept[id] = dump(state);
    return manifest;
  }

  void remove(Archive& remover, const std::vector<CheckpointId>& ids, bool sweep = true) {
    auto access = remover.lock(10);
    REQUIRE(access.remove(ids) == ids);
    if (sweep) access.sweep(pacer);
    for (const CheckpointId& gone : ids) kept.erase(gone);
  }

  void prune(std::uint64_t keep_last) {
    const auto ids = archive->lock(10).plan({.keep_last = keep_last});
    const std::size_t before = kept.size();
    remove(*archive, ids);
    REQUIRE(kept.size() == std::min<std::size_t>(before, keep_last));
  }

  void check_all_exact() {
    const auto history = RunHistory(root).history();
    REQUIRE(history.size() == kept.size());
    auto info = history.begin();
    for (const auto& [expected_id, expected] : kept) {
      REQUIRE(info->path.filename() == expected_id.name());
      REQUIRE(dump(load(root, {.step = *info++}).state) == expected);
    }
  }

  [[nodiscard]] std::uint64_t pack_bytes_on_disk() const {
    std::uint64_t total = 0;
    for (const auto& file : std::filesystem::directory_iterator(root / paths::kPacks))
      total += file.file_size();
    return total;
  }

  std::shared_ptr<Disk> disk;
  std::optional<Archive> archive;
  CheckpointId id;
  WriteCap pacer;
  std::map<CheckpointId, std::string> kept;
};

// Changes the low bits of some weights, as a small learning rate does.
void drift(Random& random, const Tensor& tensor) {
  const auto words = tensor.elements<std::uint32_t>();
  for (std::size_t i = random() % 16; i < words.size(); i += 1 + random() % 32) words[i] ^= 1 + random() % 7;
}

void replace_bytes(Random& random, std::span<std::byte> bytes) {
  std::ranges::copy(random_bytes(random, bytes.size()), bytes.begin());
}

Value make_model(Random& random) {
  List biases;
  for (int i = 0; i < 20; ++i) biases.emplace_back(random_weights(random, 1 + 37 * i));
  return Dict{{"biases", std::move(biases)},
              {"drifting", random_weights(random, kChunkFloats + 5001)},
              {"frozen", random_weights(random, kChunkFloats + 33)},
              {"sparse", Tensor::zeros(DType::bfloat16, {kChunkBytes + 9})},
              {"replaced", random_tensor(random, DType::uint8, {1})}};
}

void train(Random& random, Value& model) {
  for (const Value& bias : model.at("biases").as_list()) drift(random, bias.as_tensor());
  drift(random, model.at("drifting").as_tensor());
  const auto rows = bytes_of(model.at("sparse").as_tensor());
  if (random() % 3 != 0) replace_bytes(random, rows.subspan(random() % (rows.size() - 512), 512));
  model["replaced"] =
      random_tensor(random, DType::int16, {static_cast<std::int64_t>(1 + random() % 100'000)});
}

// Calls `check` on every proper prefix of `text`, and on every copy that has one bit flipped.
void for_each_damage(const std::string& text,
                     const std::function<void(const std::string&, bool cut)>& check) {
  for (std::size_t at = 0; at < text.size(); ++at) {
    check(text.substr(0, at), true);
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = text;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      check(flipped, false);
    }
  }
}

}  // namespace

TEST_CASE_METHOD(Store, "Random saves, removals, prunes and restarts keep every checkpoint exact",
                 "[store]") {
  const auto compression = GENERATE(Compression::off, Compression::automatic, Compression::max);
  const auto seed = GENERATE(1, 2);
  CAPTURE(compression, seed);
  Random random(seed * 10 + static_cast<int>(compression));
  Value model = make_model(random);
  std::size_t differences = 0;
  std::size_t references = 0;

  for (int turn = 0; turn < 40; ++turn) {
    CAPTURE(turn);
    const auto choice = random() % 10;
    if (choice < 6 || kept.empty()) {
      train(random, model);
      const Manifest manifest = commit(model, {.compression = compression,
                                               .differential = random() % 8 != 0,
                                               .validate = Validation::full,
                                               .max_file_bytes = random() % 2 == 0 ? kGiB : kChunkBytes,
                                               .threads = static_cast<unsigned>(1 + random() % 2)});
      for (const Chunk& chunk : manifest.chunks) {
        const bool own = pack_owner(manifest.packs[chunk.piece.pack].name) == id;
        references += own ? 0 : 1;
        differences += own && chunk.base ? 1 : 0;
      }
      continue;
    }
    if (choice < 8) {
      // The remover may be another process, and may die before it has swept.
      Archive other(disk);
      const auto victim = std::next(kept.begin(), static_cast<std::ptrdiff_t>(random() % kept.size()))->first;
      remove(choice == 6 ? *archive : other, {victim}, random() % 2 == 0);
    } else if (choice == 8) {
      prune(1 + random() % 4);
    } else {
      restart(random() % 2 == 0 ? IoMode::automatic : IoMode::threads);
      id.step = static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(id.step + 1));
    }
    check_all_exact();
  }

  archive->lock(10).sweep(pacer);
  check_all_exact();
  const Verdict verdict = verify_run(*disk);
  CHECK(verdict.whole.size() == kept.size());
  CHECK(verdict.damaged.empty());
  CHECK(verdict.other_faults.empty());
  CAPTURE(verdict.leftovers);
  CHECK(verdict.leftovers.empty());
  CHECK(references > 0);
  // "auto" takes differences only when the disk itself is slow, which a cap on writes does not show.
  CHECK((differences > 0) == (compression == Compression::max));
}

TEST_CASE_METHOD(Store, "On a slow disk, auto takes only the differences that keep a restore quick",
                 "[store]") {
  archive.emplace(std::make_shared<LaggingDisk>(disk));
  Random random(1);
  const Tensor weights = random_weights(random, 40 * kChunkFloats);
  const Value state = Dict{{"w", weights}};
  const auto differences_after = [&](std::uint32_t changed_bits) {
    for (std::uint32_t& word : weights.elements<std::uint32_t>()) word ^= random() & changed_bits;
    const Manifest manifest = commit(state, {.threads = 1});
    return std::ranges::count_if(manifest.chunks, [](const Chunk& chunk) { return chunk.base.has_value(); });
  };
  CHECK(differences_after(0) == 0);
  CHECK(differences_after(0xffff) == 0);  // half the size, but with its base more than the raw chunk
  CHECK(differences_after(0x1) > 0);
  check_all_exact();
}

TEST_CASE_METHOD(Store, "Live chunks leave a mostly dead pack, and its space is freed", "[store]") {
  Random random(1);
  const Tensor changing = random_tensor(random, DType::uint8, {3 * kChunkBytes});
  const Value state =
      Dict{{"frozen", random_tensor(random, DType::uint8, {kChunkBytes})}, {"changing", changing}};
  std::vector<std::string> frozen_packs;
  for (int save = 0; save < 5; ++save) {
    replace_bytes(random, bytes_of(changing));
    const Manifest manifest = commit(state, {.compression = Compression::off});
    frozen_packs.push_back(manifest.packs[manifest.chunks[0].piece.pack].name);
    prune(1);
  }
  CHECK(frozen_packs[1] == frozen_packs[0]);
  CHECK(frozen_packs[2] != frozen_packs[0]);
  CHECK(frozen_packs[4] == frozen_packs[2]);  // it moves once
  CHECK(pack_bytes_on_disk() == 4 * kChunkBytes);
  check_all_exact();

  remove(*archive, {id});
  CHECK(pack_bytes_on_disk() == 0);
}

TEST_CASE_METHOD(Store, "No pack outgrows the limit on a file's size", "[store]") {
  const auto compression = GENERATE(Compression::off, Compression::max);
  const std::uint64_t limit = GENERATE(as<std::uint64_t>(), kChunkBytes, 2 * kChunkBytes + 1000);
  Random random(1);
  const Manifest manifest = commit(Dict{{"w", random_weights(random, 6 * kChunkFloats + 7)}},
                                   {.compression = compression, .max_file_bytes = limit});
  CHECK(manifest.packs.size() >= 3);
  for (const Pack& pack : manifest.packs)
    CHECK(std::filesystem::file_size(root / paths::pack(pack.name)) <= limit);
  check_all_exact();
}

TEST_CASE_METHOD(Store, "A damaged base is found, and is never used again", "[store]") {
  Random random(1);
  const Value state = Dict{{"w", random_weights(random, 10'000)}};
  const WriteOptions options{.compression = Compression::max};
  const std::string pack = paths::pack(commit(state, options).packs.at(0).name);
  drift(random, state.at("w").as_tensor());
  REQUIRE(commit(state, options).chunks.at(0).base);

  std::string bytes = *read_file(*disk, pack, kMiB);
  bytes[bytes.size() / 2] ^= 1;
  write_file(root / pack, bytes);
  CHECK(verify_run(*disk).damaged.size() == 2);
  CHECK_FAILS(load(root), corrupt, "no whole checkpoint");

  drift(random, state.at("w").as_tensor());
  CHECK_FALSE(commit(state, options).chunks.at(0).base);
  CHECK(dump(load(root).state) == dump(state));
}

TEST_CASE_METHOD(Store, "A record that is cut or flipped anywhere is refused", "[store][format]") {
  Random random(1);
  commit(Dict{{"w", random_weights(random, 10)}}, {});
  const std::string text = *read_file(*disk, paths::record(id), kMiB);
  REQUIRE(Record::parse(text, "it").serialize() == text);
  for_each_damage(text, [](const std::string& damaged, bool) {
    REQUIRE(thrown_by([&] { Record::parse(damaged, "it"); }).code == ErrorCode::corrupt);
  });
}

TEST_CASE_METHOD(Store, "A manifest that is cut or flipped anywhere is refused", "[store][format]") {
  Random random(1);
  const Value state = Dict{{"w", random_weights(random, 2000)}, {"b", random_weights(random, 3)}};
  commit(state, {.compression = Compression::max});
  drift(random, state.at("w").as_tensor());
  const std::string text = commit(state, {.compression = Compression::max}).serialize();
  const Record record = *read_record(*disk, id);

  for_each_damage(text, [&](const std::string& damaged, bool cut) {
    write_file(root / paths::manifest(id, 0), damaged);
    REQUIRE(thrown_by([&] { read_manifest(*disk, record); }).code == ErrorCode::corrupt);

    // Even without its checksum, what parses must not lead a reader out of bounds.
    Manifest parsed;
    if (thrown_by([&] { parsed = Manifest::parse(damaged, "it"); }).code) return;
    REQUIRE_FALSE(cut);
    REQUIRE(parsed.chunks.size() == chunk_places(parsed.description.arrays).size());
    for (const Chunk& chunk : parsed.chunks) {
      for_each_piece(chunk, [&](const Piece& piece) {
        REQUIRE(piece.offset + piece.size_bytes <= parsed.packs.at(piece.pack).size_bytes);
      });
    }
  });
}

TEST_CASE("A damaged tree is refused, or is another well-formed tree", "[format]") {
  Random random(1);
  const FlatTree flat = flatten(Dict{{"list", List{1, 2.5, "text", Value(), true, random_bytes(random, 3)}},
                                     {List{1, 2}, random_weights(random, 4)},
                                     {"blob", random_bytes(random, 2000)}});
  for_each_damage(flat.tree, [&](const std::string& damaged, bool cut) {
    const auto code = thrown_by([&] { decode_tree({damaged, flat.arrays, {}, "null"}); }).code;
    REQUIRE((code == ErrorCode::corrupt || (!code && !cut)));
  });

  std::string bottomless;
  for (int depth = 0; depth < 100'000; ++depth) bottomless += {static_cast<char>(Value::Kind::list), 1};
  CHECK_FAILS(decode_tree({bottomless, {}, {}, "null"}), corrupt, "too large");
  CHECK_FAILS(decode_tree({flat.tree, {}, {}, "null"}), corrupt, "does not list");
}

}  // namespace ckptd::test
