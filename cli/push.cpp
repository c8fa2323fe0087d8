#include <iostream>

#include "cli/remote_access.hpp"
#include "remote/upload.hpp"

namespace ckptd::cli {

int push(const Arguments& arguments) {
  const auto run = open_run(arguments.directory);
  refuse_directory_of_node(*run,
                           "The job uploads its checkpoints itself. To push by hand, first join the nodes' "
                           "directories with `ckpt cp`");
  const std::string directory = run->root();
  const RemoteChoice choice(arguments);
  RemoteAccess access(directory, choice, "pushing");
  // A directory has one catalog, on which its job relies.
  Disk& disk = *access.context().disk;
  if (const auto last = Catalog::read(disk);
      last && (last->url != remote::shown_url(choice.config.remote.url) || last->run_id != choice.run_id))
    refuse_live_run(disk);
  remote::Uploader::StepOptions options{.by_hand = true};
  // The defaults might remove what the run's own config keeps.
  if (!arguments.file.empty()) options.retention = choice.config.remote_retention();

  remote::Uploader uploader;
  List uploaded;
  List removed;
  List faults;
  std::uint64_t sent_bytes = 0;
  const auto say = [&](const std::string& line) {
    if (!arguments.json) access.say(line);
  };
  for (remote::Uploader::Step step; !step.done;) {
    step = uploader.step(access.context(), options);
    sent_bytes += step.bytes;
    if (step.uploaded) {
      uploaded.emplace_back(step.uploaded->name());
      say(cat("uploaded ", step.uploaded->name(), ": ", format_bytes(step.bytes)));
    }
    for (const CheckpointId& id : step.removed) {
      removed.emplace_back(id.name());
      say(cat("removed ", id.name(), " from the remote"));
    }
    for (const std::string& pack : step.mended) say(cat("mended pack ", pack, " from the remote"));
    for (const std::string& warning : step.warnings) {
      faults.emplace_back(warning);
      std::cerr << "ckpt: " << printable(warning) << '\n';
    }
  }
  if (arguments.json)
    print_json(
        Dict{{"uploaded", uploaded}, {"removed", removed}, {"sent_bytes", sent_bytes}, {"faults", faults}});
  if (faults.empty()) say(access.context().rclone.label() + " is up to date");
  return faults.empty() ? 0 : 1;
}

}  // namespace ckptd::cli
