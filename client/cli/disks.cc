// disks: listing and changing the data directories of one server.
#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "client/cli/store.h"
#include "client/cli/table.h"
#include "common/text.h"
#include "common/wait.h"

namespace ckptd::cli {
namespace {

using ServerDisk = v1::InspectReply::Disk;

const char* StateOf(const ServerDisk& disk) {
  if (disk.health() == ServerDisk::AWAY) return "away";
  if (disk.retiring()) return "retiring";
  return disk.health() == ServerDisk::FAILING ? "failing" : "in use";
}

class DisksCommand {
 public:
  explicit DisksCommand(const Arguments& arguments) : arguments_(arguments), store_(arguments) {}

  Output Run() {
    v1::DisksRequest request;
    reply_ = Ask(request);
    if (!arguments_.add_disk.empty()) request.set_add(arguments_.add_disk);
    if (!arguments_.retire_disk.empty()) request.set_retire(arguments_.retire_disk);
    if (!arguments_.forget_disk.empty()) request.set_forget(arguments_.forget_disk);
    // Once, since a second try would find that the disk has gone.
    if (request.change_case() != v1::DisksRequest::CHANGE_NOT_SET)
      Internally(store_.AskNode(address_, request, reply_));
    const std::string changed = reply_.changed();
    if (request.has_retire()) AwaitRetirement(changed);

    Output output = Listing();
    NameWhatIsNotWhole(output);
    if (request.has_add()) {
      absl::StrAppend(&output.text, Printable(changed),
                      " is in use; add it to the server's --data-dir\n");
    } else if (!changed.empty()) {
      absl::StrAppend(&output.text, Printable(changed),
                      request.has_retire() ? " is retired" : " is forgotten",
                      "; take it out of the server's --data-dir\n");
    }
    return output;
  }

 private:
  // Of that very node, even if it is one of a cluster.
  v1::DisksReply Ask(const v1::DisksRequest& request) {
    return store_.AskOnly<v1::DisksReply>(address_, request);
  }

  void AwaitRetirement(const std::string& directory) {
    const ProgressBar bar("retiring " + Printable(directory));
    const ckpt::Progress progress = bar.callback();
    for (uint64_t most = 0;; reply_ = Ask({})) {
      const auto disk = std::ranges::find(reply_.disks(), directory, &ServerDisk::directory);
      if (disk == reply_.disks().end()) return;
      if (!disk->retiring())
        throw Failure(ckpt::Code::kAborted, directory + " was added again meanwhile");
      std::string trouble = disk->health() == ServerDisk::AWAY ? disk->trouble() : disk->stalled();
      for (const ServerDisk& other : reply_.disks()) {
        if (trouble.empty() && disk->manifests() && !other.retiring()) trouble = other.stalled();
      }
      if (!trouble.empty()) {
        throw Failure(ckpt::Code::kFailed,
                      trouble + "; the server keeps trying, until you --add the disk again");
      }
      const uint64_t used = disk->size_bytes() - std::min(disk->size_bytes(), disk->free_bytes());
      most = std::max(most, used);
      if (!progress(most - used, most)) {
        throw Failure(ckpt::Code::kCancelled,
                      "the server goes on retiring " + directory + ", unless you --add it again");
      }
      absl::SleepFor(kCheckInterval);
    }
  }

  Output Listing() const {
    Output output;
    Fields& disks = output.json["disks"] = Fields::array();
    std::vector<Row> rows = {
        {"DIRECTORY", "STATE", "FILE SYSTEM", "SIZE", "FREE", "PACKS", "MANIFESTS"}};
    std::string notes;
    for (const ServerDisk& disk : reply_.disks()) {
      const std::string& trouble = disk.stalled().empty() ? disk.trouble() : disk.stalled();
      disks.push_back({{"directory", disk.directory()},
                       {"state", StateOf(disk)},
                       {"trouble", trouble},
                       {"file_system", disk.file_system()},
                       {"size_bytes", disk.size_bytes()},
                       {"free_bytes", disk.free_bytes()},
                       {"packs", disk.packs()},
                       {"manifests", disk.manifests()}});
      if (!trouble.empty()) absl::StrAppend(&notes, Printable(trouble), "\n");
      if (disk.health() == ServerDisk::AWAY) {
        rows.push_back({disk.directory(), StateOf(disk), "", "", "", "", ""});
        continue;
      }
      rows.push_back({disk.directory(), StateOf(disk), disk.file_system(),
                      FormatBytes(disk.size_bytes()), FormatBytes(disk.free_bytes()),
                      absl::StrCat(disk.packs()), disk.manifests() ? "yes" : "no"});
      const ServerDisk& first =
          *std::ranges::find(reply_.disks(), disk.device(), &ServerDisk::device);
      if (&first != &disk && disk.device() != 0) {
        absl::StrAppend(&notes, Printable(disk.directory()), " is on the same file system as ",
                        Printable(first.directory()), "; is its own disk mounted?\n");
      }
    }
    output.text = Table(rows) + notes;
    return output;
  }

  void NameWhatIsNotWhole(Output& output) {
    v1::SurveyReply survey;
    if (!store_.AskNode(address_, v1::SurveyRequest(), survey).ok()) return;
    std::vector<std::string> names;
    for (const v1::SurveyReply::Short& one : survey.worst()) {
      if (one.copies() == 0)
        names.push_back(absl::StrCat(one.summary().run(), "@", one.summary().step()));
    }
    output.json["not_whole"] = names;
    if (names.empty()) return;
    absl::StrAppend(&output.text, "not whole: ",
                    Printable(ListSome(names, survey.cluster().empty() ? survey.short_checkpoints()
                                                                       : names.size())),
                    "; ckpt ls marks them all\n");
  }

  const Arguments& arguments_;
  const std::string address_ = arguments_.url.servers[0].ToString();
  Store store_;
  v1::DisksReply reply_;
};

}  // namespace

Output Disks(const Arguments& arguments) {
  const Url& url = arguments.url;
  if (!url.folder.empty()) {
    throw Failure(ckpt::Code::kInvalidArgument,
                  "a folder has no disks; to give it more, serve it with ckptd --data-dir");
  }
  if (url.servers.size() != 1 || !url.run.empty()) {
    throw Failure(ckpt::Code::kInvalidArgument,
                  "disks belong to one server, so give a URL with one host and no run");
  }
  return DisksCommand(arguments).Run();
}

}  // namespace ckptd::cli
