#include "remote/relay.hpp"

#include <algorithm>

#include "common/os/system.hpp"
#include "store/format/files.hpp"
#include "store/history/install.hpp"

namespace ckptd::remote {
namespace {

constexpr std::string_view kRequestMagic = "ckptdwnt";
constexpr std::string_view kReportMagic = "ckptdhlp";
constexpr const char* kRequestFile = "remote/wanted";
constexpr const char* kReports = "remote/helpers";
constexpr double kLongestSilence_s = 5;
constexpr double kReportPeriod_s = 1;

struct HelperReport {
  enum class State : std::uint8_t { working, done, failed };
  std::uint64_t token = 0;
  State state = State::working;
  std::uint64_t beats = 0;
  Paths packs;
  CKPTD_FIELDS(token, state, beats, packs)
};

template <class T>
std::optional<T> read_hint(Disk& disk, const std::string& path, std::string_view magic) {
  try {
    const auto bytes = read_file(disk, path, limits::kRecordBytes);
    return bytes ? std::optional(unseal<T>(magic, *bytes, path)) : std::nullopt;
  } catch (const CorruptCheckpoint&) {
    return std::nullopt;
  }
}

void upload_checked(Context& context, const CheckpointId& id, const Paths& packs, const NodeRanks& own) {
  const auto record = read_record(*context.disk, id);
  if (!record) fail(ErrorCode::not_found, "checkpoint ", id.name(), " has been removed");
  DamageSearch search{
      [&packs](const std::string& pack, std::uint64_t) { return std::ranges::binary_search(packs, pack); },
      [&context] { context.monitor.beat(true); }};
  for (std::uint32_t rank = 0; rank < record->manifests.size(); ++rank) {
    if (own.has(rank)) search.ranks.push_back(rank);
  }
  if (const auto damage = find_damage(*context.disk, *record, search); !damage.empty())
    throw CorruptCheckpoint(damage.begin()->second);
  context.rclone.upload(paths::kPacks, paths::kPacks, packs);
}

}  // namespace

bool NodeRanks::has(std::uint32_t rank) const {
  return ranks.empty() || std::ranges::binary_search(ranks, rank % world_size);
}

Delegation::Delegation(Context& context, const CheckpointId& id, const Paths& packs, const NodeRanks& own)
    : context_(context), token_(random_u64()) {
  for (const std::string& pack : packs) {
    if (!own.has(pack_writer(pack))) packs_.insert(pack);
  }
  if (packs_.empty()) return;
  try {
    context.disk->make_directory(kReports);
    replace_hint(*context.disk, kRequestFile,
                 seal(kRequestMagic, PackRequest{token_, id, {packs_.begin(), packs_.end()}}));
  } catch (const SystemError&) {
    packs_.clear();  // a full disk must not end an upload
  }
}

Delegation::~Delegation() {
  try {
    if (!packs_.empty()) context_.disk->remove(kRequestFile);
  } catch (const Error&) {
    return;  // no daemon serves one request twice
  }
}

std::set<std::string> Delegation::wait() {
  Disk& disk = *context_.disk;
  std::set<std::string> left = packs_;
  std::set<std::string> undecided = packs_;
  std::map<std::string, std::uint64_t> beats;
  for (double heard_at_s = monotonic_seconds();
       !undecided.empty() && monotonic_seconds() - heard_at_s < kLongestSilence_s; sleep_seconds(0.1)) {
    bool has_news = false;
    for (const std::string& name : disk.list(kReports)) {
      const auto report = read_hint<HelperReport>(disk, cat(kReports, '/', name), kReportMagic);
      if (!report || report->token != token_) continue;
      has_news = std::exchange(beats[name], report->beats) != report->beats || has_news;
      if (report->state == HelperReport::State::working) continue;
      for (const std::string& pack : report->packs) {
        undecided.erase(pack);
        if (report->state == HelperReport::State::done) left.erase(pack);
      }
    }
    if (has_news) heard_at_s = monotonic_seconds();
    context_.monitor.beat(has_news);
  }
  return left;
}

std::optional<PackRequest> read_pack_request(Disk& disk) {
  return read_hint<PackRequest>(disk, kRequestFile, kRequestMagic);
}

void serve_pack_request(Disk& disk, const PackRequest& request, const NodeRanks& own, Monitor& monitor,
                        const std::function<Context()>& connect) {
  HelperReport report{request.token};
  for (const std::string& pack : request.packs) {
    if (pack_owner(pack) && own.has(pack_writer(pack))) report.packs.push_back(pack);
  }
  if (report.packs.empty()) return;
  double reported_at_s = 0;
  const auto tell = [&](HelperReport::State state) {
    report.state = state;
    ++report.beats;
    reported_at_s = monotonic_seconds();
    replace_hint(disk, cat(kReports, "/rank-", own.ranks.at(0)), seal(kReportMagic, report));
  };
  tell(HelperReport::State::working);
  try {
    const BeatListener listener(monitor, [&] {
      if (monotonic_seconds() - reported_at_s > kReportPeriod_s) tell(HelperReport::State::working);
    });
    Context context = connect();
    upload_checked(context, request.id, report.packs, own);
  } catch (const Error&) {
    tell(HelperReport::State::failed);
    throw;
  }
  tell(HelperReport::State::done);
}

}  // namespace ckptd::remote
