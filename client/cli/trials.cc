#include "client/cli/trials.h"

#include <algorithm>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/cli/bench_memory.h"
#include "client/cli/progress_bar.h"
#include "client/run/probe.h"
#include "client/run/run.h"
#include "common/net/link_messages.h"
#include "common/net/socket.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

using doctor::Finding;
using doctor::Verdict;

constexpr uint64_t kTrialBytes = 4 * kSlotBytes;

struct Taken {
  std::string transport;
  std::string registration;
  bool staged;
  std::string fallback;
  std::string nics;
};

class TrialRunner {
 public:
  TrialRunner(Arguments arguments, const doctor::Host& host)
      : arguments_(std::move(arguments)),
        host_(host),
        memory_(host.can_use_gpu() ? "gpu" : "host", kTrialBytes) {}

  Finding TryTransport(const std::string& name, const HostPort& node,
                       const v1::InspectReply& server) {
    const auto offered = std::ranges::find(server.endpoints(), name, &v1::Endpoint::transport);
    const bool has_nic = std::ranges::any_of(host_.nics, &doctor::Nic::usable);
    if (offered == server.endpoints().end()) {
      if (name != kRdma) return {Verdict::kNote, name, "the server does not offer it"};
      return {has_nic ? Verdict::kWarning : Verdict::kNote, name,
              "the server does not offer it: " + server.why_no_rdma(),
              has_nic ? FixForServer(server) : ""};
    }
    if (name == kRdma && !has_nic)
      return {Verdict::kNote, name, "not tried, since this host has no NIC for it"};
    if ((name == kShm || name == kGds) && !Socket::ConnectLocal(offered->host()).ok()) {
      return {Verdict::kNote, name,
              "not tried, since ckptd is on another host or in another network namespace"};
    }
    if (name == kGds && (memory_.on_host() || !host_.gds.ok())) {
      return {Verdict::kNote, name, "not tried, since it needs a GPU and cuFile"};
    }
    try {
      // gds has no link of its own to probe.
      const Taken taken = name == kGds ? SaveAndRestore(name) : Probe(node, name);
      const std::string text = FormatBytes(kTrialBytes) + " went each way, " + Manner(taken) +
                               (taken.nics.empty() ? "" : ", by " + taken.nics);
      if (name != kRdma || taken.fallback.empty()) return {Verdict::kOk, name, text};
      if (absl::StrContains(taken.fallback, client::kStagingVariable))
        return {Verdict::kNote, name, text + ": " + taken.fallback};
      return {Verdict::kWarning, name, text + ": " + taken.fallback,
              taken.staged ? "see this host's findings on dma-buf, BAR1, memlock, ACS and the IOMMU"
                           : "mend those rails, or leave their NICs out with CKPT_RDMA_DEVICES or "
                             "the server's --rdma-devices"};
    } catch (const Failure& failure) {
      if (failure.code() == ckpt::Code::kCancelled) throw;
      const bool spare =
          name == kGds && (!host_.native_gds.ok() || failure.code() == ckpt::Code::kDenied);
      return {spare ? Verdict::kNote : Verdict::kProblem, name, failure.what(),
              spare ? FixForLink(name, *offered) : FixFor(failure, FixForLink(name, *offered))};
    }
  }

  Finding TryNode(const HostPort& node) {
    try {
      const Taken taken = Probe(node, arguments_.run.transport);
      return {
          Verdict::kOk, "node",
          absl::StrCat(node.ToString(), " is reached over ", taken.transport, ", ", Manner(taken))};
    } catch (const Failure& failure) {
      if (failure.code() == ckpt::Code::kCancelled) throw;
      return {Verdict::kProblem, "node", failure.what(),
              FixFor(failure, "run ckpt doctor ckpt://" + node.ToString())};
    }
  }

  void TrySave(const HostPort& node, Trials& trials) {
    Taken taken;
    try {
      try {
        taken = SaveAndRestore(arguments_.run.transport);
        trials.findings.push_back(
            {Verdict::kOk, "save", "a scratch checkpoint was saved, restored and removed"});
      } catch (const Failure& failure) {
        if (failure.code() != ckpt::Code::kDenied) throw;
        trials.findings.push_back({Verdict::kNote, "save",
                                   absl::StrCat("none was tried: ", failure.what()),
                                   "put a run that the token may write into the URL"});
        taken = Probe(node, arguments_.run.transport);
      }
    } catch (const Failure& failure) {
      if (failure.code() == ckpt::Code::kCancelled) throw;
      return trials.findings.push_back(
          {Verdict::kProblem, "save", failure.what(),
           FixFor(failure, "mend what is named above, and see the server's log")});
    }
    trials.transport = taken.transport;
    trials.path = taken.transport + ", " + Manner(taken);
    if (!taken.fallback.empty()) absl::StrAppend(&trials.path, " (", taken.fallback, ")");
  }

 private:
  static const char* FixForServer(const v1::InspectReply& server) {
    if (absl::StrContains(server.why_no_rdma(), "loopback"))
      return "have ckptd listen beyond loopback";
    return "run ckpt doctor where ckptd runs, in its container if it has one";
  }

  static std::string FixForLink(const std::string& transport, const v1::Endpoint& endpoint) {
    if (transport == kTcp) {
      return absl::StrCat("open the server's port ", endpoint.port(),
                          " in any firewall; ckptd --data-port keeps it the same");
    }
    if (transport == kRdma)
      return "mend any finding on memlock, mtu or arp; let UDP port 4791 through for RoCE; then "
             "try "
             "the fabric itself, with rping to " +
             endpoint.host();
    if (transport == kGds)
      return "it needs a store on ext4 or XFS, /run/udev, ckptd's user, and the right to write";
    return "let this process make and map a memfd, and see the server's log";
  }

  std::string Manner(const Taken& taken) const {
    std::string from = memory_.on_host() ? "from host memory" : "from GPU memory";
    if (taken.staged) return from + " through host buffers";
    if (memory_.on_host()) return from;
    return absl::StrCat("straight ", from, taken.registration.empty() ? "" : " by ",
                        taken.registration);
  }

  Taken Probe(const HostPort& node, const std::string& transport) {
    client::RunOptions options = InternalOptions(arguments_);
    options.transport = transport == kGds ? kShm : transport;
    const auto context = Internally(client::Connect(Url{{node}}.ToString(), std::move(options)));
    memory_.Scramble();
    Taken taken{};
    for (const auto kind : {v1::Request::PUT, v1::Request::GET}) {
      const client::Report report =
          Internally(client::ProbeLink(*context, kind, memory_.bytes(), bar_.callback()));
      if (taken.staged) continue;
      taken = {report.transport, absl::StrJoin(report.registrations, " and "),
               report.bytes_staged > 0, absl::StrJoin(report.fallbacks, "; "),
               absl::StrJoin(report.nics, ", ")};
    }
    return taken;
  }

  Taken SaveAndRestore(const std::string& transport) {
    Arguments scratch = ScratchUnder(arguments_, "doctor");
    scratch.run.transport = transport;
    ckpt::Run run = OpenRun(scratch);
    const absl::Cleanup remove = [&run] { run.RemoveAll(); };
    const ckpt::Report saved = memory_.RoundTrip(run, kTrialBytes, bar_.callback()).saved;
    return {saved.transport, saved.registration, saved.bytes_staged > 0, saved.fallback,
            saved.nics};
  }

  Arguments arguments_;
  const doctor::Host& host_;
  BenchMemory memory_;
  const ProgressBar bar_{"trial"};
};

}  // namespace

std::string FixFor(const Failure& failure, std::string otherwise) {
  const auto names = [&](const char* word) { return absl::StrContains(failure.what(), word); };
  if (names("speaks protocol")) return "install the same version of ckpt and of ckptd";
  if (names("--metadata-memory")) return "raise the server's --metadata-memory";
  if (failure.code() == ckpt::Code::kNoSpace) {
    return names("quota") ? "remove checkpoints with ckpt rm, or raise the server's --quota"
                          : "remove checkpoints with ckpt rm, or free the server's disks";
  }
  if (failure.code() != ckpt::Code::kDenied) return otherwise;
  if (names("--insecure")) return "run as a user that the server lets in, or get a token";
  if (names("was not sent") || names("was made for"))
    return "give a token that \"ckptd token\" has made for this server, or none if it takes none";
  if (!names("TLS") && !names("certificate"))
    return "give --token-file, with a token that is in the server's --tokens file";
  return "give --tls-ca if and only if the server has --tls-cert, use a host name that is in "
         "its certificate, and give --tls-cert if the server asks for one";
}

Trials RunTrials(const Arguments& arguments, const doctor::Host& host, const HostPort& node,
                 const v1::InspectReply& server, const std::vector<HostPort>& others) {
  TrialRunner trier(arguments, host);
  Trials trials;
  for (const char* transport : {kShm, kRdma, kTcp, kGds}) {
    trials.findings.push_back(trier.TryTransport(transport, node, server));
  }
  for (const HostPort& other : others) trials.findings.push_back(trier.TryNode(other));
  trier.TrySave(node, trials);
  return trials;
}

}  // namespace ckptd::cli
