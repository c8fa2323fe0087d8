#include "tests/fuzz/targets.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "common/ipc/channel.hpp"
#include "common/ipc/slot.hpp"
#include "common/state/tree.hpp"
#include "common/state/tree_codec.hpp"
#include "daemon/core/base/config.hpp"
#include "exchange/json_text.hpp"
#include "exchange/layouts.hpp"
#include "exchange/model_config.hpp"
#include "exchange/peft.hpp"
#include "exchange/safetensors.hpp"
#include "libclient/peers/inventory.hpp"
#include "libclient/peers/part_server.hpp"
#include "libclient/restore/plan.hpp"
#include "libclient/session/copy.hpp"
#include "remote/backlog.hpp"
#include "remote/survey.hpp"
#include "store/chunks/codec.hpp"
#include "store/chunks/parent.hpp"
#include "store/format/files.hpp"
#include "store/format/journal.hpp"
#include "store/format/layout.hpp"
#include "store/format/run_file.hpp"

namespace ckptd::fuzz {
namespace {

constexpr std::size_t kLongest = 32 * kKiB;
constexpr std::size_t kSlotHeaderBytes = 64 + sizeof(SnapshotHeader);  // up to the ids of its blocks

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) != 0)
    throw std::runtime_error("no socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

void parse_messages(std::string_view input) {
  const auto [near, far] = socket_pair();
  ::send(far.get(), input.data(), input.size(), 0);
  Channel channel(near.get());
  while (const auto message = channel.receive()) encode(*message);
}

std::string frame_of(protocol::Body body) {
  const auto [near, far] = socket_pair();
  Channel channel(far.get());
  channel.enqueue({1, std::move(body)});
  channel.flush();
  std::string bytes(kLongest, '\0');
  bytes.resize(::recv(near.get(), bytes.data(), bytes.size(), 0));
  return bytes;
}

template <class... Bodies>
std::string frame_of_each(const std::variant<Bodies...>& /*any*/) {
  return (frame_of(Bodies{}) + ...);
}

// The start of the header's page, then the payload. Only the slot itself can hold the chunks.
void parse_slot(std::string_view input) {
  static const auto slot = Slot::create(1, kLongest);
  std::ranges::fill(slot->memory().bytes(), std::byte{0});
  const std::string_view header = input.substr(0, kSlotHeaderBytes);
  std::ranges::copy(to_bytes(header), slot->memory().bytes().begin());
  const std::uint64_t id = slot->id();
  std::memcpy(&slot->memory().bytes()[kSlotHeaderBytes], &id, sizeof id);
  std::ranges::copy(to_bytes(input.substr(header.size())), slot->payload().begin());
  const Snapshot snapshot = slot->snapshot({});
  DistributedCheckpoint layout;
  add_to_layout(0, snapshot.description, layout);
  if (!slot->state().streamed) find_nonfinite(snapshot.description.arrays, snapshot.chunks, 1);
}

std::string slot_of(const Manifest& manifest) {
  const auto slot = Slot::create(1, kLongest);
  const std::string description = encode(manifest.description);
  ChunkTable chunks{{slot}};
  for (const ChunkPlace& place : chunk_places(manifest.description.arrays))
    chunks.refs.push_back({0, static_cast<std::uint32_t>(place.size_bytes), 0, ChunkRef::Place::block});
  slot->describe(manifest.header, description, chunks);
  const auto* bytes = reinterpret_cast<const char*>(slot->memory().bytes().data());
  return std::string(bytes, kSlotHeaderBytes) +
         std::string(bytes + Slot::kHeaderBytes, description.size() + chunks.refs.size() * sizeof(ChunkRef));
}

// The checksums are made here, or nearly every input would end at them. It goes on as a restore does.
void parse_manifests(std::string_view input) {
  const auto files = decode<std::vector<std::string>>(input);
  if (files.size() < 2) fail(ErrorCode::corrupt, "it needs shared.manifest and a manifest");
  const Lending lending(SharedChunks::parse(seal_bytes("ckptdshr", files[0]), "shared"));
  std::vector<Part> parts;
  for (const std::string& file : std::span(files).subspan(1)) {
    parts.push_back({Manifest::parse(seal_bytes("ckptdman", file), "manifest")});
    lending.resolve(parts.back().manifest, "manifest");
    DistributedCheckpoint layout;
    add_to_layout(0, parts.back().manifest.description, layout);
  }
  static const auto nowhere = open_disk(CKPTD_FIXTURES);
  Assembly assembly(*nowhere, std::move(parts), {});
  const auto plan = plan_restore(assembly, nullptr, {}, false);
  for (const Value* node : plan->new_tensors)
    assembly.check(placeholder_of(node->as_tensor()).array, box_of(node->as_tensor()));
}

std::string with_checksum(std::string_view json) {
  return cat(R"({"checksum":")", to_hex(hash_of(json)), "\",", json);
}

std::string without_checksum(const std::string& json) { return json.substr(json.find(',') + 1); }

void parse_record(std::string_view input) {
  const Record record = Record::parse(with_checksum(input), "record");
  static_cast<void>(record.summary().info("run", {}));
  static_cast<void>(bases_to_merge(record));
}

// The chunk's size in two bytes, then its coded form. What decodes must also survive being coded again.
void parse_chunk(std::string_view input) {
  static Codec codec;
  static const Bytes base(1 << 16, std::byte{7});
  Decoder decoder(input);
  Bytes chunk(std::bit_cast<std::uint16_t>(decoder.read<std::array<char, 2>>()));
  if (chunk.empty()) fail(ErrorCode::corrupt, "no chunk is empty");
  codec.decode(to_bytes(input.substr(2)), base.data(), chunk);
  const auto coded = codec.encode(static_cast<std::size_t>(input[2]), chunk, nullptr);
  if (!coded) return;
  Bytes again(chunk.size());
  codec.decode(Bytes(coded->begin(), coded->end()), nullptr, again);
  if (again != chunk) throw std::logic_error("a chunk changed in coding");
}

std::string chunk_of(std::size_t width) {
  Bytes chunk(1024);
  for (std::size_t i = 0; i < chunk.size(); i += width) chunk[i] = static_cast<std::byte>(i * i % 5);
  Codec codec;
  const auto coded = codec.encode(width, chunk, nullptr).value();
  return cat('\0', '\4', as_text(Bytes(coded.begin(), coded.end())));
}

// The first byte says which kind of file follows.
void parse_import(std::string_view input) {
  const char kind = Decoder(input).take(1)[0];
  input.remove_prefix(1);
  if (kind == 'i') {
    exchange::parse_index(input);
  } else if (kind == 'f') {
    exchange::parse_specs(input);
  } else {
    exchange::header_size(input.substr(0, exchange::kLeadBytes), input.size());
    exchange::parse_header(input, input.size());
  }
}

// A config on the first line, and then a model's tag and its tensors' names.
void parse_export(std::string_view input) {
  const auto next_line = [&input] {
    const std::string_view line = input.substr(0, input.find('\n'));
    input.remove_prefix(std::min(line.size() + 1, input.size()));
    return line;
  };
  const std::string config = exchange::decode_text(next_line());
  exchange::parse_json_object(config);
  exchange::with_dtype(config, DType::float16);
  exchange::recorded_adapters(next_line());
  Tensor tensor;
  tensor.owner = std::make_shared<Placeholder>();
  exchange::Selection selection;
  while (!input.empty()) selection.tensors.push_back({std::string(next_line()), "", tensor});
  exchange::select_adapter(selection, "a", config);
}

// A journal, or with a first byte of 'l' what a trainer may have left in its log.
void parse_journal(std::string_view input) {
  const char kind = Decoder(input).take(1)[0];
  input.remove_prefix(1);
  Journal journal;
  if (kind == 'l') {
    const auto log = std::make_unique<StepLog>();
    std::memcpy(static_cast<void*>(log.get()), input.data(), std::min(input.size(), sizeof(StepLog)));
    journal.take_from(*log, true);
  } else {
    journal = Journal::parse(seal_bytes("ckptdjnl", input), "journal");
  }
  journal.writes.add({.commits = {{1, 2, Cause::timed}}});
  try {
    Journal::parse(journal.serialize(), "journal");
  } catch (const CorruptCheckpoint&) {
    std::abort();  // what is written must be read
  }
}

// What a run learns from its remote, and keeps of it. The first byte says which kind follows.
void parse_remote(std::string_view input) {
  const char kind = Decoder(input).take(1)[0];
  input.remove_prefix(1);
  if (kind == 'c') {
    remote::Backlog::of({}, Catalog::parse(seal_bytes("ckptdcat", input), "catalog"), {});
  } else if (kind == 'r') {
    const RunFile run = RunFile::parse(with_checksum(input), "run.json");
    static_cast<void>(run.troubles.standing_of({1, 44}));
    static_cast<void>(run.serialize());
  } else {
    const auto listing = remote::parse_listing(input);
    if (!listing) fail(ErrorCode::io, "it is no listing");
    for (const auto& [path, size_bytes] : *listing) {
      remote::Claim::parse(path);
      remote::checkpoint_file_at(path);
      remote::pack_at(path);
    }
  }
}

// The magic and the version come before it, and the checksum after.
std::string content_of(const Catalog& catalog) {
  const std::string sealed = catalog.serialize();
  return sealed.substr(9, sealed.size() - 9 - sizeof(Hash));
}

// What ranks tell each other. The first byte says which kind follows.
void parse_peer_note(std::string_view input) {
  const char kind = Decoder(input).take(1)[0];
  input.remove_prefix(1);
  if (kind == 'c') {
    const Contents contents = Contents::parse(input);
    chunk_places(contents.description.arrays);
    array_digests(contents.manifest());
  } else if (kind == 'r') {
    decode<PeerRequest>(input);
  } else {
    Inventory sum;
    sum.add(decode<Inventory>(input));
    for (const KnownStep& step : sum.steps) static_cast<void>(step.missing().describe());
    static_cast<void>(sum.entries(&KnownStep::is_checkpoint));
  }
}

void parse_config(std::string_view input) {
  Config config;
  apply_config(config, input, "config", ConfigScope::daemon);
  remote::without_secrets(config.remote.url, config.remote.url);
  describe_config(std::move(config));
}

constexpr const char* kConfig = R"([daemon]
memory_budget = "50%"
[policy]
schedule = [{ every = 100, until = 1000 }, { every = 1000 }]
interval = "1h30m"
[retention]
keep_best = { metric = "loss", mode = "min", count = 1 }
max_size = "1.5 GiB"
[peers]
copies = 2
[storage]
max_write_rate = "200MB/s"
[hooks]
on_commit = ["true", "x"]
[remote]
url = ":s3,endpoint='http://a:1',key=secret:bucket/runs"
)";

}  // namespace

bool Target::accepts(std::string_view input) const {
  try {
    parse(input.substr(0, kLongest));
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::map<std::string, Target> targets() {
  const auto disk = open_disk(CKPTD_FIXTURES "/format-2");
  const CheckpointId id{2, 4};
  const auto file = [&disk](const std::string& path) { return read_file(*disk, path, kLongest).value(); };
  std::vector<Manifest> manifests;
  std::vector<std::string> files{encode(SharedChunks::parse(file(paths::shared(id)), "shared"))};
  for (std::uint32_t rank = 0; rank < 3; ++rank) {
    manifests.push_back(Manifest::parse(file(paths::manifest(id, rank)), "manifest"));
    files.push_back(encode(manifests.back()));
  }
  const std::string record = file(paths::record(id));
  exchange::Header header{{{"w", DType::float32, {2, 3}}, {"b", DType::bfloat16, {4}}}, {{"format", "pt"}}};
  std::map<std::string, Target> all;
  all["wire"] = {parse_messages,
                 {frame_of(protocol::Open{.path = "run", .settings = "{}"}),
                  frame_of(protocol::Opened{}) + frame_of(protocol::Damaged{{"a", "b"}}),
                  frame_of_each(protocol::Body())}};
  all["slot"] = {parse_slot, {slot_of(manifests[0])}};
  all["manifest"] = {parse_manifests, {encode(files)}};
  const auto old_record = read_file(*open_disk(CKPTD_FIXTURES "/format-1"), paths::record(id), kLongest);
  all["record"] = {parse_record, {without_checksum(record), without_checksum(old_record.value())}};
  all["chunk"] = {parse_chunk, {chunk_of(1), chunk_of(2), chunk_of(4), chunk_of(8)}};
  all["import"] = {parse_import,
                   {cat('s', exchange::encode_header(header), std::string(32, 'x')),
                    cat('i', exchange::encode_index({{"w", "a.safetensors"}}, 32)),
                    cat('f', exchange::encode_specs({3, {{"w", {10, 4}, 0, {4, 3, 3}}}}))}};
  all["export"] = {parse_export,
                   {R"({"peft_type": "LORA", "bias": "all", "dtype": null, "text": {"dtype": "float32"}})"
                    "\n"
                    R"(OrderedDict:["",["ckptd.peft_configs",{"a":"{}"}]])"
                    "\nbase_model.model.q.lora_A.a.weight\nbase_model.model.q.base_layer.bias"
                    "\nbase_model.model.h.modules_to_save.a.weight\nbase_model.e.trainable_tokens_delta.a"}};
  const Catalog catalog{.whole = {{id, {Record::parse(record, "record")}}},
                        .damaged = {{{2, 3}, "fault"}},
                        .record_bytes = {{id, record.size()}}};
  all["remote"] = {
      parse_remote,
      {cat('c', content_of(catalog)), cat('r', without_checksum(file(paths::kRun))),
       cat('r', without_checksum(
                    RunFile{.troubles = {{{Cause::loss_spike, 45, {1, 44}, {2}, {{1, 43}}}}}}.serialize())),
       cat("l0;", remote::Claim{2, 7, "ab-cd"}.path(), "\n-1;packs/\n9;", paths::record(id), "\n0;",
           paths::mark(id, kPinMark), "\n9;", paths::pack(manifests[0].packs.at(0).name))}};
  Inventory inventory{{KnownStep::of(Record::parse(record, "record"))}};
  inventory.steps[0].shares[0].nodes = {0, 1};
  all["peer"] = {parse_peer_note,
                 {cat('c', encode(Contents::of(manifests[0]))),
                  cat('r', encode(PeerRequest{.chunks = {{0, 2}}})), cat('i', encode(inventory))}};
  const auto log = std::make_unique<StepLog>();
  log->add_step(3, 1);
  log->add_loss(3, 0.5);
  log->add_event(3, 1, Cause::loss_spike, "text");
  Journal journal;
  journal.take_from(*log, true);
  all["journal"] = {
      parse_journal,
      {cat('j', encode(journal)), cat('l', std::string_view(reinterpret_cast<const char*>(log.get()), 512))}};
  all["config"] = {parse_config, {kConfig}};
  return all;
}

}  // namespace ckptd::fuzz
