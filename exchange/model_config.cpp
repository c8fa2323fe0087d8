#include "exchange/model_config.hpp"

#include "exchange/input.hpp"
#include "exchange/json_text.hpp"

namespace ckptd::exchange {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

// The string, word or punctuation at the start of some valid JSON.
std::string_view first_token(std::string_view text) {
  if (!text.starts_with('"')) return text.substr(0, text.starts_with("null") ? 4 : 1);
  std::size_t at = 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return text.substr(0, at + 1);
}

// Transformers called it `torch_dtype` before 4.56.
bool is_dtype_key(std::string_view token) { return token == R"("dtype")" || token == R"("torch_dtype")"; }

bool names_wide_float(std::string_view token) {
  return token == R"("float16")" || token == R"("bfloat16")" || token == R"("float32")" ||
         token == R"("float64")";
}

}  // namespace

std::string read_config(const std::string& path) {
  const std::string text = InputFile(path).read_text();
  parse_file(path, [&text] { return parse_json_object(text); });
  return decode_text(text);
}

std::string with_dtype(std::string_view config, DType dtype) {
  const std::string name = cat('"', dtype_name(dtype), '"');
  std::string out;
  std::string_view key;       // the token before the last colon
  std::string_view previous;  // the last token that was not white space
  int depth = 0;
  bool has_own = false;
  while (!config.empty()) {
    const std::string_view token = first_token(config);
    config.remove_prefix(token.size());
    if (kJsonSpace.find(token[0]) != std::string_view::npos) {
      out += token;
      continue;
    }
    const bool is_dtype = previous == ":" && is_dtype_key(key);
    const bool is_own = is_dtype && depth == 1 && (token == "null" || token.starts_with('"'));
    has_own = has_own || is_own;
    if (token == "}" && depth == 1 && !has_own) {
      out.erase(out.find_last_not_of(kJsonSpace) + 1);
      out += cat(previous == "{" ? "" : ",", "\n  \"dtype\": ", name, '\n');
    }
    out += is_own || (is_dtype && names_wide_float(token)) ? std::string_view(name) : token;
    depth += token == "{" ? 1 : token == "}" ? -1 : 0;
    if (token == ":") key = previous;
    previous = token;
  }
  return out;
}

}  // namespace ckptd::exchange
