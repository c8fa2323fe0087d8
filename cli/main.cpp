#include <CLI/CLI.hpp>
#include <iostream>

#include "cli/cli.hpp"

namespace ckptd::cli {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Inspects and manages checkpoints, and the daemon that writes them.", "ckpt");
  app.footer(
      "A CHECKPOINT is a step, a name from `ckpt ls`, latest, best or healthy.\n"
      "Exit status: 0 fine, 1 failed or damage found, 2 wrong usage.");
  app.set_version_flag("--version", CKPTD_VERSION);
  app.require_subcommand(1);
  Arguments arguments;
  int (*chosen)(const Arguments&) = nullptr;
  const auto verb = [&](const char* name, int (*function)(const Arguments&), const char* help) {
    CLI::App* command = app.add_subcommand(name, help);
    command->add_flag("--json", arguments.json, "Print JSON");
    return command->callback([&chosen, function] { chosen = function; });
  };
  const auto run_verb = [&](const char* name, int (*function)(const Arguments&), const char* help,
                            int least = 0, int most = 0) {
    CLI::App* command = verb(name, function, help);
    command->add_option("RUN", arguments.directory, "The run's directory")->required();
    if (most != 0)
      command->add_option("CHECKPOINT", arguments.checkpoints)
          ->required(least > 0)
          ->expected(std::max(least, 1), most);
    return command;
  };

  run_verb("ls", ls, "List a run's checkpoints, oldest first");
  run_verb("show", show, "Show a checkpoint's tree, metrics and metadata", 0, 1)
      ->add_flag("--graph", arguments.graph, "List the graph's nodes instead");
  run_verb("diff", diff, "Compare two checkpoints, tensor by tensor", 2, 2);
  run_verb("verify", verify, "Read and check every byte of every checkpoint");
  CLI::App* pruning = run_verb("prune", prune, "Apply the run's retention, and remove leftovers");
  pruning->add_flag("-n,--dry-run", arguments.dry_run, "Only say what would go");
  pruning
      ->add_option_function<int>(
          "--keep-last", [&](int count) { arguments.keep_last = count; }, "In place of retention.keep_last")
      ->check(CLI::Range(1, INT32_MAX));
  run_verb("pin", pin, "Keep checkpoints whatever retention says", 1, -1);
  run_verb("unpin", unpin, "Hand checkpoints back to retention", 1, -1);
  run_verb("rm", rm, "Remove checkpoints", 1, -1);
  verb("runs", runs, "List the runs below a directory")
      ->add_option("DIRECTORY", arguments.directory)
      ->required();
  verb("status", status, "Show the daemon's runs, and the work at risk");
  verb("persist", persist, "Make the newest snapshot durable now")
      ->add_option("RUN", arguments.directory, "By default, all runs");
  verb("stop", stop, "Persist every run's newest snapshot, then stop the daemon")
      ->add_flag("--force", arguments.force, "Even if a snapshot cannot be written");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  const int exit_status = chosen(arguments);
  if (!std::cout.flush()) fail(ErrorCode::io, "cannot write the output");
  return exit_status;
}

}  // namespace
}  // namespace ckptd::cli

int main(int argc, char** argv) {
  try {
    return ckptd::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "ckpt: " << error.what() << '\n';
    return 1;
  }
}
