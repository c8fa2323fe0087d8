#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "cli/cli.hpp"
#include "cli/grammar.hpp"
#include "daemon/core/base/units.hpp"
#include "libclient/session/opening.hpp"
#include "store/format/run_path.hpp"

namespace ckptd::cli {
namespace {

constexpr const char* kSummary = "Inspects and manages checkpoints, and the daemon that writes them.";
constexpr const char* kNotes =
    "A CHECKPOINT is a step, a name from `ckpt ls`, latest, best or healthy.\n"
    "Exit status: 0 fine, 1 failed or damage found, 2 wrong usage.";

// Where the command of `ckpt run` starts, or `argc`. Its arguments are kept from the parser, which would take
// its options and split a word such as "[1,2]".
int find_command(int argc, char** argv) {
  if (argc < 2 || std::string_view(argv[1]) != "run") return argc;
  int at = 2;
  while (at < argc && argv[at][0] == '-') {
    const std::string_view word = argv[at];
    at += word == "--retry" ? 2 : 1;
    if (word == "--") break;
  }
  return std::min(at, argc);
}

class CommandLine {
 public:
  CommandLine() {
    app_.footer(cat(kNotes, "\n`ckpt VERB --help` has examples."));
    app_.set_version_flag("--version", CKPTD_VERSION);
    app_.require_subcommand(1);
    app_.failure_message([](const CLI::App* app, const CLI::Error& error) {
      const auto verbs = app->get_subcommands();
      const auto unknown = app->remaining();
      const std::string fault = verbs.empty() && !unknown.empty() ? in_quotes(unknown[0]) + " is not a verb"
                                                                  : printable(error.what());
      return cat("ckpt: ", fault, ". See `ckpt ", verbs.empty() ? "" : verbs[0]->get_name() + ' ',
                 "--help`\n");
    });
    add_run_verbs();
    add_copy();
    add_export();
    add_import();
    add_remote_verbs();
    add_daemon_verbs();
    add_setup_verbs();
  }

  int execute(int argc, char** argv) {
    const int command_at = find_command(argc, argv);
    try {
      app_.parse(std::min(command_at + 1, argc), argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    arguments_.command.assign(argv + command_at, argv + argc);
    const int exit_status = chosen_(arguments_);
    if (!std::cout.flush()) fail(ErrorCode::io, "cannot write the output");
    return exit_status;
  }

 private:
  using Action = std::function<int(const Arguments&)>;

  // What the help, the manual page and the completions say of a verb. Each example follows its name.
  struct Help {
    const char* name;
    const char* text;
    std::vector<const char*> examples;
  };

  CLI::App* plain_verb(const Help& help, const Action& action) {
    std::vector<std::string>& examples = examples_[help.name];
    for (const std::string_view example : help.examples)
      examples.push_back(cat("ckpt ", help.name, example.empty() ? "" : " ", example));
    return app_.add_subcommand(help.name, help.text)
        ->group(group_)
        ->footer("Examples:\n  " + join(examples, "\n  "))
        ->callback([this, action] { chosen_ = action; });
  }

  CLI::App* verb(const Help& help, const Action& action) {
    CLI::App* command = plain_verb(help, action);
    command->add_flag("--json", arguments_.json, "Print JSON");
    return command;
  }

  static Action on_run(const Action& action) {
    return [action](const Arguments& arguments) {
      if (!arguments.directory.empty()) check_run_path(absolute_path(arguments.directory));
      return action(arguments);
    };
  }

  // Takes a run, and from `least` to `most` of its checkpoints; -1 is any number.
  CLI::App* run_verb(const Help& help, const Action& action, int least = 0, int most = 0) {
    CLI::App* command = verb(help, on_run(action));
    command->add_option("RUN", arguments_.directory, "The run's directory")->required();
    if (most != 0) {
      command
          ->add_option("CHECKPOINT", arguments_.checkpoints,
                       "A step, a name from `ckpt ls`, latest, best or healthy")
          ->required(least > 0)
          ->expected(std::max(least, 1), most);
    }
    return command;
  }

  void add_run_verbs() {
    group_ = "Runs (these need no daemon)";
    run_verb({"ls", "List a run's checkpoints, oldest first", {"runs/gpt2", "runs/gpt2 --json"}}, ls);
    run_verb({"show", "Show a checkpoint's tree, metrics and metadata", {"runs/gpt2", "runs/gpt2 best"}},
             show, 0, 1)
        ->add_flag("--graph", arguments_.graph, "List the graph's nodes instead");
    run_verb({"diff", "Compare two checkpoints, tensor by tensor", {"runs/gpt2 1000 latest"}}, diff, 2, 2);
    run_verb({"report",
              "Show a run's attempts, and what its crashes, rollbacks and saves cost",
              {"runs/gpt2", "runs/gpt2 --html report.html"}},
             report_run)
        ->add_option("--html", arguments_.file, "Also write it as a page, with the loss over time")
        ->type_name("FILE");
    run_verb({"verify", "Read and check every byte of every checkpoint", {"runs/gpt2"}}, verify);
    CLI::App* pruning = run_verb({"prune",
                                  "Apply the run's retention, and remove leftovers",
                                  {"runs/gpt2", "runs/gpt2 --keep-last 2 --dry-run"}},
                                 prune);
    pruning->add_flag("-n,--dry-run", arguments_.dry_run, "Only say what would go");
    pruning
        ->add_option_function<int>(
            "--keep-last", [this](int count) { arguments_.keep_last = count; },
            "In place of retention.keep_last")
        ->check(CLI::Range(1, INT32_MAX).description(""))
        ->type_name("N");
    run_verb({"pin", "Keep checkpoints whatever retention says", {"runs/gpt2 best 5000"}}, pin, 1, -1);
    run_verb({"unpin", "Hand checkpoints back to retention", {"runs/gpt2 5000"}}, unpin, 1, -1);
    run_verb({"rm", "Remove checkpoints", {"runs/gpt2 4000 5000"}}, rm, 1, -1);
    verb({"runs", "List the runs below a directory", {"sweeps/"}}, runs)
        ->add_option("DIRECTORY", arguments_.directory)
        ->required();
  }

  template <class Target>
  static void add_number(CLI::App* command, const char* flag, Target& target, std::int64_t least,
                         std::int64_t most, const char* help) {
    command
        ->add_option_function<std::int64_t>(
            flag, [&target](std::int64_t number) { target = number; }, help)
        ->check(CLI::Range(least, most).description(""))
        ->type_name("N");
  }

  void add_copy() {
    CLI::App* command = verb({"cp",
                              "Make a new run that holds only some checkpoints",
                              {"runs/gpt2 gpt2-last", "runs/gpt2 gpt2-picks --step best --step 5000"}},
                             cp);
    // Releases of CLI11 differ in how they share words between two parameters, so one takes them all.
    const auto split = [this](const std::vector<std::string>& words) {
      if (words.size() < 2) throw CLI::RequiredError("DESTINATION");
      arguments_.sources.assign(words.begin(), words.end() - 1);
      arguments_.directory = words.back();
    };
    command
        ->add_option_function<std::vector<std::string>>(
            "DIRECTORY", split,
            "The run, or several directories of one run, and last the DESTINATION, which is new or empty")
        ->required();
    command->add_option("--step", arguments_.checkpoints, "Which one; may be repeated (default: latest)")
        ->allow_extra_args(false)
        ->type_name("CHECKPOINT");
  }

  void add_export() {
    auto& options = arguments_.exporting;
    CLI::App* command = run_verb(
        {"export",
         "Write a checkpoint's tensors as safetensors files",
         {"runs/gpt2 gpt2-hf --config config.json", "runs/gpt2 gpt2-hf --average 5 --dtype bfloat16",
          "runs/gpt2 ema.safetensors --step best --keys ema", "runs/gpt2 by-rank --keys model --ranks 8"}},
        export_files);
    command->add_option("OUTPUT", options.output, "A file that ends in .safetensors, or a folder")
        ->required();
    command
        ->add_option_function<std::string>(
            "--step", [this](const std::string& name) { arguments_.checkpoints = {name}; },
            "Which one (default: latest). newest also looks at the snapshots in this node's memory")
        ->type_name("CHECKPOINT");
    command->add_option("--keys", options.keys, "Only this part of the state; may be repeated")
        ->allow_extra_args(false)
        ->type_name("PATH");
    command->add_option("--format", options.format, "By default, by OUTPUT's name, the model and --ranks")
        ->check(CLI::IsMember(
            {exchange::kSafetensors, exchange::kHuggingFace, exchange::kPeft, exchange::kFerrotorch}));
    command->add_option("--config", options.config_file, "The model's config.json, or adapter_config.json")
        ->type_name("FILE");
    command->add_option("--dtype", options.dtype, "Cast the floats to this")
        ->check(CLI::IsMember({"bfloat16", "float16", "float32", "float64"}));
    add_number(command, "--average", options.average, 1, INT32_MAX,
               "The mean of this many regular checkpoints, up to --step");
    command->add_option("--adapter", options.adapter, "For peft: which of the model's adapters")
        ->type_name("NAME");
    const auto set_shard_size = [&options](const std::string& text) {
      const auto bytes = parse_bytes(text);
      if (!bytes || *bytes < 1)
        throw CLI::ValidationError("--max-shard-size", R"(must be a size such as "2GB")");
      options.max_shard_bytes = static_cast<std::uint64_t>(std::min(*bytes, 0x1p62));
    };
    command
        ->add_option_function<std::string>("--max-shard-size", set_shard_size,
                                           "For huggingface (default: 5GB)")
        ->type_name("SIZE");
    add_number(command, "--ranks", options.ranks, 1, exchange::kMostRanks,
               "For ferrotorch (default: the checkpoint's)");
    add_number(command, "--shard-dim", options.shard_dim, 0, limits::kDimensions - 1,
               "For ferrotorch (default: 0)");
    add_number(command, "--from-rank", options.from_rank, 0, INT32_MAX,
               "Whose values to take where ranks have their own");
    command->add_flag("--untie", options.untie, "Write a tied tensor under each of its names");
    command->add_flag("--overwrite", options.overwrite, "Replace an older export");
  }

  void add_import() {
    auto& options = arguments_.importing;
    CLI::App* command =
        run_verb({"import",
                  "Make safetensors files a run's newest checkpoint",
                  {"runs/tuned gpt2-hf", "runs/tuned ema.safetensors --step 5000 --under ema"}},
                 import_files);
    command->add_option("SOURCE", arguments_.file, "A safetensors file, an index, or their folder")
        ->required();
    add_number(command, "--step", options.step, 0, INT64_MAX, "The checkpoint's step (default: 0)");
    command
        ->add_option_function<std::string>(
            "--under", [&options](const std::string& path) { options.under = path; },
            "Its place in the state (default: model, for a state dict)")
        ->type_name("PATH");
    command->add_option("--tie", options.ties, "Tie a tensor to another; may be repeated")
        ->allow_extra_args(false)
        ->type_name("NEW=OLD");
  }

  CLI::App* remote_verb(const Help& help, const Action& action) {
    CLI::App* command = run_verb(help, action);
    command->add_option("URL", arguments_.url,
                        "An rclone destination (default: the run's last, or remote.url)");
    command->add_option("--run-id", arguments_.run_id, "Its name there (default: the run's last)")
        ->type_name("ID");
    command->add_option("--config", arguments_.file, "A config to apply on top of the daemon's")
        ->type_name("FILE");
    return command;
  }

  void add_remote_verbs() {
    remote_verb({"push",
                 "Upload what a run's remote lacks",
                 {"runs/gpt2 s3:bucket/runs --run-id gpt2-a", "runs/gpt2"}},
                push);
    CLI::App* pulling = remote_verb({"pull",
                                     "Fetch checkpoints from a run's remote, and mend damaged ones",
                                     {"runs/gpt2 s3:bucket/runs --run-id gpt2-a", "runs/gpt2 --step best"}},
                                    pull);
    CLI::Option* all = pulling->add_flag("--all", arguments_.all, "Every checkpoint there");
    pulling
        ->add_option("--step", arguments_.checkpoints,
                     "Which one; may be repeated (default: the newest there)")
        ->allow_extra_args(false)
        ->type_name("CHECKPOINT")
        ->excludes(all);
  }

  void add_daemon_verbs() {
    group_ = "The daemon";
    verb({"status", "Show the daemon's runs, and the work at risk", {"", "--watch"}}, status)
        ->add_flag("-w,--watch", arguments_.watch,
                   "Show it anew each second; with --json, one object a line");
    verb({"persist", "Make the newest snapshot durable now", {"", "runs/gpt2"}}, on_run(persist))
        ->add_option("RUN", arguments_.directory, "By default, all runs");
    verb({"stop", "Persist every run's newest snapshot, then stop the daemon", {""}}, stop)
        ->add_flag("--force", arguments_.force,
                   "Even if a snapshot cannot be written, and without waiting for uploads");

    CLI::App* running =
        plain_verb({"run",
                    "Run a job, and exit with its status once its last snapshot is durable",
                    {"-- python train.py", "--retry 10m -- torchrun --nproc-per-node 8 train.py"}},
                   run);
    const auto set_retry = [this](const std::string& text) {
      const auto seconds = parse_seconds(text);
      if (!seconds)
        throw CLI::ValidationError("--retry", R"(must be a time with its unit, such as "90s" or "10m")");
      arguments_.retry_s = *seconds;
    };
    running
        ->add_option_function<std::string>(
            "--retry", set_retry, "How long to retry a last write or upload that fails (default: 2m)")
        ->type_name("TIME");
    running->add_option("COMMAND", arguments_.command, "The program and its arguments")->required();
  }

  void add_setup_verbs() {
    group_ = "Set-up";
    CLI::App* checking = verb(
        {"config", "Check the config, and print each value in force with its origin", {"", "train.toml"}},
        config);
    checking->add_option("FILE", arguments_.file, "A file to apply on top of the daemon's");
    checking->add_flag("-q,--quiet", arguments_.quiet, "Print errors only");
    verb({"doctor", "Check this machine, and say how to fix what is amiss", {"", "/scratch/runs"}}, doctor)
        ->add_option("DIRECTORY", arguments_.directory, "Where runs will lie (default: here)");
    CLI::App* testing =
        verb({"selftest", "Train, kill and resume a small model in each capture mode", {"", "/scratch/runs"}},
             selftest);
    testing->add_option("DIRECTORY", arguments_.directory,
                        "Where to keep its runs meanwhile (default: here)");
    testing
        ->add_option("--python", arguments_.file,
                     "One that has ckptd and PyTorch (default: this program's own)")
        ->type_name("FILE");
    plain_verb({"install-units",
                "Install and start the systemd user units, which keep snapshots when the daemon dies",
                {"", "image/etc/systemd/user"}},
               install_units)
        ->add_option("DIRECTORY", arguments_.directory, "Only write them, here");
    const auto print = [](const std::string& text) { return std::cout << text ? 0 : 1; };
    plain_verb({"completion",
                "Print a shell's completion script",
                {"bash > ~/.local/share/bash-completion/completions/ckpt", "fish | source"}},
               [this, print](const Arguments&) { return print(completion_script(grammar(), shell_)); })
        ->add_option("SHELL", shell_)
        ->required()
        ->check(CLI::IsMember({"bash", "zsh", "fish"}));
    plain_verb({"man", "Print the manual page's source", {"| man -l -"}},
               [this, print](const Arguments&) { return print(manual_page(grammar())); });
  }

  static Parameter describe(const CLI::Option& option) {
    Parameter parameter{.help = option.get_description(),
                        .required = option.get_required(),
                        .repeats = option.get_expected_max() > 1};
    for (const std::string& name : option.get_snames()) parameter.flags.push_back("-" + name);
    for (const std::string& name : option.get_lnames()) parameter.flags.push_back("--" + name);
    // The parser spells a set of choices as TYPE:{a,b}.
    const std::string type = option.get_type_name();
    if (option.get_expected_max() > 0)
      parameter.value = parameter.flags.empty() ? option.get_name(true) : type.substr(0, type.find(':'));
    if (const std::size_t at = type.find('{'); at != std::string::npos)
      parameter.choices = CLI::detail::split(type.substr(at + 1, type.find('}') - at - 1), ',');
    return parameter;
  }

  Grammar grammar() {
    Grammar grammar{CKPTD_VERSION, kSummary, kNotes};
    for (CLI::App* command : app_.get_subcommands({})) {
      const std::string& name = command->get_name();
      Verb& entry = grammar.verbs.emplace_back(Verb{name, command->get_description(), {}, examples_[name]});
      for (const CLI::Option* option : command->get_options()) {
        if (option != command->get_help_ptr()) entry.parameters.push_back(describe(*option));
      }
    }
    return grammar;
  }

  CLI::App app_{kSummary, "ckpt"};
  std::string group_;
  std::map<std::string, std::vector<std::string>> examples_;
  Arguments arguments_;
  std::string shell_;
  Action chosen_;
};

}  // namespace
}  // namespace ckptd::cli

int main(int argc, char** argv) {
  // A wheel's launcher is a Python script, which leaves these ignored.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_DFL);
  try {
    return ckptd::cli::CommandLine().execute(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "ckpt: " << ckptd::printable(error.what()) << '\n';
    return 1;
  }
}
