#include "cli/grammar.hpp"
#include "common/os/text.hpp"

namespace ckptd::cli {
namespace {

// One or more lines of text in which roff finds no request.
std::string roff(const std::string& text) {
  std::string out = "\\&";
  for (const char letter : text) {
    switch (letter) {
      case '\\':
        out += "\\e";
        break;
      case '-':
        out += "\\-";
        break;
      case '\'':
        out += "\\(aq";
        break;
      case '`':
        out += "\\(ga";
        break;
      case '\n':
        out += "\n\\&";
        break;
      default:
        out += letter;
    }
  }
  return out + '\n';
}

std::string spelling(const Parameter& parameter) {
  const std::string value = parameter.choices.empty() ? parameter.value : join(parameter.choices, "|");
  return cat(join(parameter.flags, ", "), parameter.flags.empty() || value.empty() ? "" : " ", value,
             parameter.repeats ? "..." : "");
}

std::string section(const Verb& verb) {
  std::string usage = "ckpt " + verb.name;
  std::string details;
  for (const Parameter& parameter : verb.parameters) {
    if (parameter.flags.empty() || parameter.required)
      usage += parameter.required ? ' ' + spelling(parameter) : cat(" [", spelling(parameter), ']');
    if (!parameter.help.empty()) details += cat(".TP\n.B ", roff(spelling(parameter)), roff(parameter.help));
  }
  return cat(".SS ", roff(usage), roff(verb.help + '.'), details, ".PP\n.RS\n.EX\n",
             roff(join(verb.examples, "\n")), ".EE\n.RE\n");
}

}  // namespace

std::string manual_page(const Grammar& grammar) {
  std::string page = cat(".TH CKPT 1 \"\" \"ckptd ", grammar.version, R"("
.SH NAME
ckpt \- inspect and manage training checkpoints
.SH SYNOPSIS
.B ckpt
.I VERB
.RI [ OPTION ...]
.RI [ ARGUMENT ...]
.SH DESCRIPTION
)",
                         roff(grammar.summary), roff(grammar.notes), ".SH VERBS\n");
  for (const Verb& verb : grammar.verbs) page += section(verb);
  return page + R"(.SH ENVIRONMENT
.TP
.B CKPTD_SOCKET
The daemon's socket.
.TP
.B CKPTD_CONFIG
The daemon's config, in place of the system's and the user's.
.SH SEE ALSO
.BR ckptd.toml (5),
.BR ckptd (8)
)";
}

}  // namespace ckptd::cli
