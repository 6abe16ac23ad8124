#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/doctor/judge.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/text.h"

namespace ckptd::doctor {
namespace {

using enum Verdict;
using absl::StrCat;

Finding JudgeDisk(const v1::InspectReply::Disk& disk) {
  constexpr uint64_t kAsGoodAsFull = 64 * kMiB;
  if (disk.health() == v1::InspectReply::Disk::AWAY)
    return {kProblem, "disk", disk.trouble(),
            "mount it, or if it is lost, use ckpt disks --forget"};
  if (disk.health() == v1::InspectReply::Disk::FAILING)
    return {kProblem, "disk", disk.trouble(), "save what it has with ckpt disks --retire"};
  if (!disk.stalled().empty()) return {kProblem, "disk", disk.stalled(), "see ckpt disks"};
  const std::string& kind = disk.file_system();
  const std::string text =
      StrCat(disk.directory(), " is on ", kind,
             disk.size_bytes() == 0 ? ""
                                    : StrCat(", with ", FormatBytes(disk.free_bytes()), " free of ",
                                             FormatBytes(disk.size_bytes())));
  if (disk.free_bytes() < std::max(kAsGoodAsFull, disk.size_bytes() / 10)) {
    return {disk.free_bytes() < kAsGoodAsFull ? kProblem : kWarning, "disk", text,
            "add a disk with ckpt disks; or unless an archive makes room, remove checkpoints or "
            "lower keep_last"};
  }
  constexpr char kFix[] = "give --data-dir a directory on ext4 or XFS, on a local drive";
  if (kind == "tmpfs" || kind == "ramfs")
    return {kWarning, "disk", text + "; a reboot loses it", kFix};
  if (kind == "overlayfs") return {kWarning, "disk", text + "; it goes with its container", kFix};
  if (kind == "nfs")
    return {kWarning, "disk", text + "; every byte crosses the network twice", kFix};
  return {kOk, "disk", text};
}

Finding JudgeArchive(const v1::ArchiveStatus& archive) {
  const std::string& trouble = archive.trouble().empty() ? archive.stall() : archive.trouble();
  if (trouble.empty()) {
    return {kOk, "archive",
            StrCat(archive.path(), " can be read and written, and has ", archive.archived(), " of ",
                   archive.archived() + archive.waiting(), " checkpoints")};
  }
  const size_t split =
      trouble.find("rclone") == std::string::npos ? trouble.rfind("; ") : std::string::npos;
  return {kProblem, "archive", trouble.substr(0, split),
          split != std::string::npos
              ? trouble.substr(split + 2)
              : StrCat("if it lasts, try \"rclone lsf ", archive.path(),
                       "\" on the server, as ckptd's user and with its environment")};
}

}  // namespace

Findings JudgeServer(const v1::InspectReply& server, const std::string& address) {
  const std::string text = StrCat("ckptd ", server.version(), " at ", address);
  Findings findings = {server.version() == kVersion
                           ? Finding{kOk, "server", text}
                           : Finding{kNote, "server", StrCat(text, "; this is ckpt ", kVersion),
                                     "upgrade the older one"}};
  for (const v1::InspectReply::Disk& disk : server.disks()) findings.push_back(JudgeDisk(disk));
  findings.push_back(server.io_uring()
                         ? Finding{kOk, "io_uring", "the server uses it"}
                         : Finding{kWarning, "io_uring",
                                   "the server cannot use it, and has threads instead", kUringFix});
  if (const auto& lacking = server.lacking_arp_ignore(); !lacking.empty())
    findings.push_back(JudgeArp({lacking.begin(), lacking.end()}, "the server's "));
  const uint64_t needed = server.lanes() * kLaneBytes *
                          std::ranges::count(server.endpoints(), kRdma, &v1::Endpoint::transport);
  if (server.has_locked_memory_limit() && server.locked_memory_limit() < needed) {
    findings.push_back({kProblem, "memlock",
                        StrCat("the server's limit is ", FormatBytes(server.locked_memory_limit()),
                               ", and rdma needs ", FormatBytes(needed), " for its lanes"),
                        StrCat("for ckptd, ", kMemlockFix)});
  }
  return findings;
}

Findings JudgeStore(const v1::SurveyReply& survey) {
  Findings findings;
  for (const std::string& trouble : survey.troubles()) {
    const size_t split = trouble.rfind("; ");
    findings.push_back({kProblem, "cluster", trouble.substr(0, split),
                        split == std::string::npos ? "" : trouble.substr(split + 2)});
  }
  if (survey.awaited() > 0) {
    findings.push_back({kProblem, "cluster",
                        StrCat("it waits for ", survey.awaited(), " more of its nodes to report"),
                        "start them, with --rebuild"});
  }
  uint32_t taking = 0;
  for (const v1::SurveyReply::Node& node : survey.nodes()) {
    const std::string name = node.address().empty() ? "the server" : node.address();
    taking += node.up() && !node.draining() ? 1 : 0;
    if (!node.up() && !node.drained()) {
      findings.push_back({kProblem, "node", name + " is down",
                          StrCat("start it; or drain and forget ", node.id().substr(0, 8),
                                 ", if it is gone for good")});
    } else if (!node.trouble().empty()) {
      findings.push_back({kProblem, "node", StrCat(name, " takes no saves: ", node.trouble()),
                          "see its log, and check its disks and network"});
    }
    if (node.stray_stripes() > 0) {
      findings.push_back(
          {kNote, "node",
           StrCat(name, " has ", node.stray_stripes(), " sets of files that no checkpoint names"),
           survey.cluster().empty() ? "if manifests are missing, put them back; if not, delete "
                                      "packs/*.aside; then restart"
                                    : "its log has their ids; stop it, and delete them"});
    }
  }
  if (taking < survey.replicas()) {
    findings.push_back(
        {kProblem, "cluster",
         StrCat("too few nodes take saves for ", survey.replicas(), " copies: ", taking),
         "start more, or lower that with ckpt replicas"});
  }
  if (survey.has_archive()) findings.push_back(JudgeArchive(survey.archive()));
  if (survey.short_checkpoints() == 0) {
    findings.push_back({kOk, "copies",
                        StrCat("checkpoints: ", survey.checkpoints(),
                               "; none is known to be damaged or to lack a copy")});
  } else {
    findings.push_back({kProblem, "copies",
                        StrCat("checkpoints: ", survey.checkpoints(),
                               "; lacking sound copies: ", survey.short_checkpoints()),
                        survey.cluster().empty() ? "ckpt verify says what is damaged"
                                                 : "repair mends those that have a copy; of the "
                                                   "others, ckpt verify says what is damaged"});
  }
  return findings;
}

}  // namespace ckptd::doctor
