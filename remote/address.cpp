#include "remote/address.hpp"

#include <algorithm>
#include <cctype>
#include <optional>
#include <vector>

#include "common/os/fail.hpp"

namespace ckptd::remote {
namespace {

constexpr std::string_view kHidden = "***";
constexpr std::size_t kLongestRunId = 200;
// Hiding a shorter value would garble messages, and keep no secret.
constexpr std::size_t kShortestSecret = 4;

// rclone's grammar is [:]NAME[,KEY[=VALUE]]...:PATH. A value may be in quotes, which it doubles to hold one.
struct ConnectionString {
  std::size_t name_end = 0;
  std::size_t colon = 0;
  std::vector<std::string> values;
};

std::optional<ConnectionString> parse_connection(std::string_view url) {
  ConnectionString parsed{url.find_first_of(",:/", 1)};
  std::size_t at = parsed.name_end;
  while (at < url.size() && url[at] == ',') {
    at = url.find_first_of("=,:", at + 1);
    if (at >= url.size() || url[at] != '=') continue;
    std::string& value = parsed.values.emplace_back();
    if (++at < url.size() && (url[at] == '"' || url[at] == '\'')) {
      const char quote = url[at++];
      for (; at < url.size() && (url[at] != quote || (++at < url.size() && url[at] == quote)); ++at)
        value += url[at];
    } else {
      for (; at < url.size() && url[at] != ',' && url[at] != ':'; ++at) value += url[at];
    }
  }
  parsed.colon = at;
  return at < url.size() && url[at] == ':' ? std::optional(parsed) : std::nullopt;
}

void replace_each(std::string& text, std::string_view old, std::string_view replacement) {
  for (std::size_t at = 0; (at = text.find(old, at)) != std::string::npos; at += replacement.size())
    text.replace(at, old.size(), replacement);
}

}  // namespace

std::string url_fault(std::string_view url) {
  if (std::any_of(url.begin(), url.end(), [](unsigned char byte) { return std::iscntrl(byte) != 0; }))
    return "has a control character. Remove it";
  if (url.starts_with(' ') || url.ends_with(' ')) return "starts or ends with a space. Remove it";
  if (url.starts_with('/')) return {};
  const auto parsed = parse_connection(url);
  if (!parsed || url.starts_with('-'))
    return R"(must name an rclone remote, as in "s3:bucket/prefix", or be an absolute path)";
  if (url.substr(parsed->colon).starts_with("://")) {
    return R"(has "://". rclone's form is "REMOTE:bucket/prefix", and in a connection string an endpoint )"
           "needs quotes";
  }
  // The daemon starts rclone in the run's directory.
  if (url.substr(0, parsed->name_end) == ":local" && !url.substr(parsed->colon).starts_with(":/"))
    return "must have an absolute path";
  return {};
}

void check_run_id(const std::string& run_id) {
  if (run_id.empty()) {
    fail(ErrorCode::invalid_argument,
         "remote.url is set, so the run needs an explicit run_id: directories' names are too often alike. "
         "Pass "
         "one that no other run there has");
  }
  const auto is_plain = [](unsigned char byte) {
    return byte < 0x80 &&
           (std::isalnum(byte) != 0 || std::string_view("._-+=@").find(byte) != std::string::npos);
  };
  if (run_id.size() > kLongestRunId || run_id[0] == '.' || run_id[0] == '-' ||
      !std::all_of(run_id.begin(), run_id.end(), is_plain)) {
    fail(ErrorCode::invalid_argument, "the run_id ", in_quotes(run_id),
         " cannot name a run on a remote. Use up to ", kLongestRunId,
         " ASCII letters, digits and ._-+=@, starting with neither a dot nor a dash");
  }
}

std::string run_url(const std::string& url, const std::string& run_id) {
  return cat(url, url.ends_with(':') || url.ends_with('/') || run_id.empty() ? "" : "/", run_id);
}

std::string shown_url(const std::string& url) {
  const auto parsed = url.starts_with('/') ? std::nullopt : parse_connection(url);
  if (!parsed || parsed->colon == parsed->name_end) return url;
  return cat(url.substr(0, parsed->name_end), ',', kHidden, url.substr(parsed->colon));
}

bool is_abridged(const std::string& shown) { return shown.find(cat(',', kHidden, ':')) != std::string::npos; }

std::string without_secrets(std::string text, const std::string& url) {
  auto parsed = url.starts_with('/') ? std::nullopt : parse_connection(url);
  if (!parsed || parsed->colon == parsed->name_end) return text;
  replace_each(text, url.substr(parsed->name_end, parsed->colon - parsed->name_end), cat(',', kHidden));
  // The longest first, since one may hold another.
  std::ranges::sort(parsed->values, std::greater(), &std::string::size);
  for (const std::string& value : parsed->values) {
    if (value.size() < kShortestSecret || value == "true" || value == "false") continue;
    std::string escaped;  // as rclone quotes a string
    for (const char byte : value) escaped += cat(byte == '"' || byte == '\\' ? "\\" : "", byte);
    replace_each(text, escaped, kHidden);
    replace_each(text, value, kHidden);
  }
  return text;
}

}  // namespace ckptd::remote
