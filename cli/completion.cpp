#include "cli/grammar.hpp"
#include "common/os/text.hpp"

namespace ckptd::cli {
namespace {

// In single quotes, as all three shells read them.
std::string quoted(const std::string& text) {
  std::string out = "'";
  for (const char letter : text) out += letter == '\'' ? "'\\''" : std::string(1, letter);
  return out + "'";
}

bool is_checkpoint(const Parameter& parameter) { return parameter.value == "CHECKPOINT"; }

// Follows a `ckpt ls RUN`.
constexpr const char* kCheckpointNames =
    "2>/dev/null | awk '/^[0-9]/ { print $1 }'; echo latest best healthy";

// What to offer for a positional parameter or an option's value, where that is not a file.
std::string bash_words(const Parameter& parameter) {
  if (is_checkpoint(parameter)) return cat("$(ckpt ls \"${given[0]/#\\~/$HOME}\" ", kCheckpointNames, ")");
  return join(parameter.choices, " ");
}

std::string bash(const Grammar& grammar) {
  std::vector<std::string> names;
  std::string cases;
  for (const Verb& verb : grammar.verbs) {
    names.push_back(verb.name);
    std::string flags = "--help";
    std::string valued;
    std::string choices;
    std::size_t position = 0;
    for (const Parameter& parameter : verb.parameters) {
      const std::string words = bash_words(parameter);
      for (const std::string& flag : parameter.flags) {
        flags += ' ' + flag;
        if (!parameter.value.empty()) valued += ' ' + flag;
        if (!words.empty()) choices += cat("    [[ $3 != ", flag, " ]] || words=\"", words, "\"\n");
      }
      if (!parameter.flags.empty()) continue;
      if (!words.empty()) {
        choices += cat("    [[ $pending || ${#given[@]} ", parameter.repeats ? "-lt " : "-ne ", position,
                       " ]] || words=\"", words, "\"\n");
      }
      ++position;
    }
    cases +=
        cat("  ", verb.name, ")\n    flags='", flags, "'\n    _ckpt_scan", valued, "\n", choices, "    ;;\n");
  }
  return cat(R"(# Sorts the words before the cursor, given the options that take a value.
_ckpt_scan() {
  local word
  for word in "${COMP_WORDS[@]:2:COMP_CWORD-2}"; do
    if [[ $pending ]]; then pending=
    elif [[ " $* " == *" $word "* ]]; then pending=1
    elif [[ $word != -* ]]; then given+=("$word")
    fi
  done
}

_ckpt() {
  local flags='--help --version' words= pending= given=() verb=
  ((COMP_CWORD == 1)) || verb=${COMP_WORDS[1]}
  case $verb in
  '') words=')",
             join(names, " "), "' ;;\n", cases, R"(  esac
  [[ $2 != -* ]] || words=$flags
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")
}
complete -o default -F _ckpt ckpt
)");
}

std::string zsh_specification(const Parameter& parameter, const std::string& flag) {
  std::string action = parameter.choices.empty() ? "_files" : cat('(', join(parameter.choices, " "), ')');
  if (is_checkpoint(parameter)) action = "_ckpt_checkpoints";
  const std::string value = parameter.value.empty() ? "" : cat(':', parameter.value, ':', action);
  if (flag.empty()) return quoted(cat(parameter.repeats ? "*" : "", value));
  std::string help;
  for (const char letter : parameter.help) help += cat(letter == '[' || letter == ']' ? "\\" : "", letter);
  return quoted(cat(flag, '[', help, ']', value));
}

std::string zsh(const Grammar& grammar) {
  std::string verbs;
  std::string cases;
  for (const Verb& verb : grammar.verbs) {
    verbs += cat("    ", quoted(cat(verb.name, ':', verb.help)), '\n');
    cases += cat("  ", verb.name, ") _arguments");
    for (const Parameter& parameter : verb.parameters) {
      if (parameter.flags.empty()) cases += ' ' + zsh_specification(parameter, "");
      for (const std::string& flag : parameter.flags) cases += ' ' + zsh_specification(parameter, flag);
    }
    cases += " ;;\n";
  }
  return cat("#compdef ckpt\n\n_ckpt_checkpoints() { compadd -- $(ckpt ls ${(Q)line[1]/#\\~/$HOME} ",
             kCheckpointNames, ") }\n\n_ckpt() {\n  local -a line verbs=(\n", verbs, R"(  )
  if ((CURRENT == 2)); then _describe verb verbs; return; fi
  shift words
  ((CURRENT--))
  case $words[1] in
)",
             cases, R"(  esac
}

if [[ $funcstack[1] == _ckpt ]]; then _ckpt "$@"; else compdef _ckpt ckpt; fi
)");
}

std::string fish(const Grammar& grammar) {
  std::string script =
      cat("function __ckpt_checkpoints\n    set -l given (commandline -opc | string match -v -- '-*')\n"
          "    set -q given[3]; or return\n    begin; ckpt ls $given[3] ",
          kCheckpointNames, "; end | string split ' '\nend\n");
  for (const Verb& verb : grammar.verbs) {
    script +=
        cat("complete -c ckpt -f -n __fish_use_subcommand -a ", verb.name, " -d ", quoted(verb.help), '\n');
    for (const Parameter& parameter : verb.parameters) {
      std::string terms;
      for (const std::string& flag : parameter.flags)
        terms += flag.starts_with("--") ? " -l " + flag.substr(2) : " -s " + flag.substr(1);
      if (!parameter.flags.empty())
        terms += cat(parameter.value.empty() ? "" : " -r", " -d ", quoted(parameter.help));
      if (!parameter.choices.empty()) terms += " -f -a " + quoted(join(parameter.choices, " "));
      if (is_checkpoint(parameter)) terms += " -a '(__ckpt_checkpoints)'";
      if (!terms.empty())
        script += cat("complete -c ckpt -n '__fish_seen_subcommand_from ", verb.name, "'", terms, '\n');
    }
  }
  return script;
}

}  // namespace

std::string completion_script(const Grammar& grammar, const std::string& shell) {
  return shell == "bash" ? bash(grammar) : shell == "zsh" ? zsh(grammar) : fish(grammar);
}

}  // namespace ckptd::cli
